"""Publish a model in each supported way to the Hub that HF_ENDPOINT names, and record each one's logits."""

import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tiny import tiny_converted
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from workflow import QUIET, run

from splat_hf.training.callbacks import HubCallback

assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
source, data, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
token, tokens, logits = os.environ["HF_TOKEN"], torch.arange(3, 43)[None], {}


def record(name, model):
    logits[str(name)] = model.eval()(tokens).logits.detach()


def load(name):
    return AutoModelForCausalLM.from_pretrained(name)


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

publish = {"push_to_hub": True, "hub_token": token, "max_steps": 1, "save_steps": 1}
adapted = get_peft_model(load("user/model"), LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
for name, trained in (("unfinished", model), ("adapter", adapted)):
    args = TrainingArguments(folder / name, **QUIET, **publish, hub_model_id=f"user/{name}")
    trainer = Trainer(trained, args, train_dataset=rows, callbacks=[HubCallback()])
    trainer.train()
trainer.push_to_hub()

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
model.push_to_hub("user/same-weights")
model.get_input_embeddings().weight.data += 1
model.push_to_hub("user/other-weights")
model.push_to_hub("user/own-card")
torch.save(logits, folder / "logits.pt")
