"""Publish a model in each supported way to the Hub that HF_ENDPOINT names, and record each one's logits."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, create_repo, hf_hub_download, upload_file
from peft import LoraConfig, get_peft_model
from tiny import tiny_converted, tiny_host
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from workflow import QUIET, ROOT, flags, run

from splat_hf import convert
from splat_hf.export.upload import upload_checkpoint
from splat_hf.training.callbacks import HubCallback

assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
source, data, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
token, tokens, logits = os.environ["HF_TOKEN"], torch.arange(3, 43)[None], {}


def record(name, model):
    logits[str(name)] = model.eval()(tokens).logits.detach()


def load(name, **options):
    return AutoModelForCausalLM.from_pretrained(name, **options)


def edit(repo, name, change):
    text = change(Path(hf_hub_download(repo, name)).read_text("utf-8"))
    upload_file(path_or_fileobj=text.encode(), path_in_repo=name, repo_id=repo)


model = load(source)
model.push_to_hub("user/model", tags=["mine"])
record("user/model", model)

publish = {"push_to_hub": True, "hub_model_id": "user/stock", "hub_token": token}
args = TrainingArguments(folder / "stock", **QUIET, **publish, max_steps=2, save_steps=1)
rows = [{"input_ids": tokens[0], "labels": tokens[0]}]
trainer = Trainer(model, args, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(source))
trainer.train()
trainer.push_to_hub()
record("user/stock", model)
record(folder / "stock" / "checkpoint-2", model)

# The first commit to each of these fails, and with it the upload of the root's .gitignore.
publish = {"push_to_hub": True, "hub_token": token, "max_steps": 1, "save_steps": 1, "hub_strategy": "checkpoint"}
adapted = get_peft_model(load("user/model"), LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
for name, trained in (("interrupted", model), ("adapter", adapted)):
    args = TrainingArguments(folder / name, **QUIET, **publish, hub_model_id=f"user/{name}")
    trainer = Trainer(trained, args, train_dataset=rows)
    trainer.train()
    trainer.push_to_hub()

for name, callbacks in (("unfinished", []), ("with-callback", [HubCallback()])):
    args = TrainingArguments(folder / name, **QUIET, **publish, hub_model_id=f"user/{name}")
    tokenizer = AutoTokenizer.from_pretrained(source)
    Trainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks).train()
    record(f"user/{name}", model)

# Each of these holds a local path on disk: the base model's, or the best checkpoint's.
settings = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
local = get_peft_model(load(source), settings)
local.push_to_hub("user/local-base")
best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
args = TrainingArguments(folder / "local-run", **QUIET, **publish, **best, hub_model_id="user/local-run")
trainer = Trainer(local, args, train_dataset=rows, eval_dataset=rows)
trainer.train()
trainer.push_to_hub()
injected = load(source)
injected.add_adapter(settings)
injected.push_to_hub("user/injected")


def push_with_trainer(name, **card):
    args = TrainingArguments(folder / name, **QUIET, hub_model_id=f"user/{name}")
    Trainer(load(source), args).push_to_hub(**card)


load(source, window=8).push_to_hub("user/trainer-twice")
for name in ("trainer-twice", "trainer-edited"):
    push_with_trainer(name, model_name="first")
edit("user/trainer-edited", "README.md", lambda text: text + "My own words.\n")
edit("user/trainer-edited", ".gitignore", lambda text: text + "notes.txt\n")
for name in ("trainer-twice", "trainer-edited"):
    push_with_trainer(name, model_name="second")

for example, options in (("causal_lm", ["--tune", "lora", "--max_length", "32"]), ("with_trl", ["--bf16", "false"])):
    texts = Path(data).with_name("documents.jsonl")
    options += flags(**QUIET, **publish, hub_model_id=f"user/{example}", output_dir=folder / example)
    sys.argv = ["example", "user/model", str(texts), *options]
    runpy.run_path(str(ROOT / "examples" / f"train_{example}.py"))

for part in (tiny_host(), AutoTokenizer.from_pretrained(source)):
    part.save_pretrained(folder / "teacher")
(folder / "teacher" / "README.md").write_text("---\nlicense: mit\n---\nThe teacher's own words.\n")
convert(folder / "teacher").push_to_hub("user/fresh")
edit("user/fresh", "tokenizer_config.json", lambda text: text.replace("{", '{"edited": true,', 1))
convert(folder / "teacher").push_to_hub("user/fresh")

tiny_converted("vit", AutoModel, sinks=1).save_pretrained(folder / "vision")
(folder / "vision" / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
AutoModel.from_pretrained(folder / "vision").push_to_hub("user/vision")

for tune in ("full", "lora"):
    publish = {"push_to_hub": True, "hub_model_id": f"user/{tune}", "hub_token": token}
    run(
        folder / tune, model="user/model" if tune == "full" else source, data=data, eval_data=data, tune=tune, **publish
    )
    record(f"user/{tune}", load(folder / tune))

model = load(folder / "full")
for name in ("same-weights", "round-trip", "edited-card", "stale", "added-token", "edited-code"):
    model.push_to_hub(f"user/{name}")
model.save_pretrained(folder / "full", push_to_hub=True, repo_id="user/own-card")
for name in ("user/by-list", "user/filled-card"):
    upload_checkpoint(HfApi(), folder / "full", ["README.md", "config.json"], create_repo(name, exist_ok=True).repo_id)
load("user/round-trip").push_to_hub("user/round-trip")
load(folder / "full", window=8).push_to_hub("user/other-window")
edit("user/edited-card", "README.md", lambda text: text.replace("apache-2.0\n", "mit\n", 1) + "\nMy own words.\n")
edit("user/edited-code", "splat_modeling_cache.py", lambda text: text + "mine = 1\n")
with pytest.raises(ValueError, match="overwrite the changes in user/edited-code's splat_modeling_cache"):
    model.push_to_hub("user/edited-code")
with pytest.raises(ValueError, match="overwrite the changes in user/edited-code's splat_modeling_cache"):
    push_with_trainer("edited-code")

model.get_input_embeddings().weight.data += 1
for name in ("other-weights", "own-card", "filled-card", "licence-only", "edited-card", "licence-only"):
    model.push_to_hub(f"user/{name}")

model = load("user/same-weights")
model.push_to_hub("user/tuned-in-place")
model = load("user/tuned-in-place")
model.get_input_embeddings().weight.data += 1
model.push_to_hub("user/tuned-in-place")

tokenizer = AutoTokenizer.from_pretrained(source)
tokenizer.add_tokens(["<new>"])
model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
model.push_to_hub("user/resized")
for part in (model, tokenizer):
    part.save_pretrained(folder / "resized")
load(folder / "resized").push_to_hub("user/added-token")
torch.save(logits, folder / "logits.pt")
