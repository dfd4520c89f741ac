import json
import shutil
import signal

import datasets
import pytest
import torch
from safetensors.torch import load_file
from tiny import tiny_converted, tiny_host, tiny_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from workflow import QUIET, ROOT, SMALL, changed, flags, largest_difference, python, run, weights

from splat_hf.cli import main
from splat_hf.training.arguments import parse_arguments

RECIPES = ROOT / "examples" / "recipes"
NATIVE = '{"hidden_size": 32, "num_hidden_layers": 2}'


def trainable(folder):
    """A choice among tokens gives the scorers of the slots no gradient."""
    return {name for name in weights(folder) if ".scorer." not in name}


def test_flags_win_over_a_recipe_whose_values_are_converted(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("model: m\ndata: d\nlearning-rate: 1e-3\nmax_steps: 7\nsave_strategy: no\nmuon: yes\nseed: 1\n")
    ours, theirs, chosen = parse_arguments([str(recipe), *flags(**QUIET, output_dir=tmp_path, seed=42, muon=False)])
    assert (theirs.learning_rate, theirs.max_steps, theirs.save_strategy) == (1e-3, 7, "no")
    assert (theirs.seed, ours.muon, chosen["max_steps"]) == (42, False, 7)
    recipe.write_text("lerning_rate: 1\n")
    with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
        parse_arguments([str(recipe)])


def test_no_repeated_option_drops_a_value(tmp_path):
    common = flags(**QUIET, model="m", output_dir=tmp_path)
    ours, _, _ = parse_arguments([*common, "--data", "a", "--data", "b", "c", "--eval-data", "d", "--eval_data", "e"])
    assert (ours.data, ours.eval_data) == (["a", "b", "c"], ["d", "e"])
    with pytest.raises(ValueError, match="--column is given twice"):
        parse_arguments([*common, "--data", "a", "--text_column", "x", "--column", "y"])
    (tmp_path / "recipe.yaml").write_text("data: a\ndata: b\n")
    with pytest.raises(ValueError, match="gives data twice"):
        parse_arguments([str(tmp_path / "recipe.yaml"), *common])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "either --model"),
        ({"model": "./nowhere"}, "No such model folder"),
        ({"data": "nowhere.txt"}, "No such file"),
        ({"lora_rank": 4}, "lora_rank does nothing without --tune lora"),
        ({"streaming": True, "max_steps": -1}, "--streaming needs --max_steps"),
        ({"eval_split": "test"}, "no separate split"),
        ({"muon": True, "optim": "sgd"}, "muon pairs with AdamW"),
        ({"push_to_hub": True, "hub_strategy": "every_save"}, "finished model only"),
        ({"max_length": 10**7}, "limits are 2 and 1,048,576"),
        ({"tune": "lora", "lora_rank": 10**7}, "limits are 1 and 4,096"),
        ({"gradient_accumulation_steps": 10**9}, "limits are 1 and 65,536"),
        ({"per_device_train_batch_size": 2**16, "max_length": 2**20}, "beyond the limit"),
        ({"tune": "lora", "lora_targets": "q_proj,value"}, "no module 'value'"),
        ({"resume_from_checkpoint": "nowhere"}, "not a complete checkpoint"),
    ],
)
def test_a_bad_option_ends_in_one_line(files, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        main(["train", *flags(**SMALL | {"model": files.llama, "data": files.text} | options, output_dir=tmp_path)])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_run_never_overwrites_other_work(files, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for resume in (None, "last"):
        with pytest.raises(FileExistsError):
            run(tmp_path, model=files.llama, data=files.text, resume_from_checkpoint=resume)
    with pytest.raises(ValueError, match="would overwrite"):
        run(files.llama, model=files.llama, data=files.text)


def test_training_rows_are_never_scored_as_a_held_out_split(files, tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["one film", "another film"]})
    rows.save_to_disk(tmp_path / "whole")
    with pytest.raises(ValueError, match="no separate split 'test'"):
        run(tmp_path / "out", model=files.llama, data=tmp_path / "whole", eval_split="test")
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "split")
    assert "eval_loss" in run(tmp_path / "out", model=files.llama, data=tmp_path / "split", eval_split="test")


def test_resuming_a_finished_run_publishes_no_loss_of_zero(files, tmp_path):
    assert run(tmp_path, model=files.llama, data=files.text)["train_loss"] > 0
    run(tmp_path, model=files.llama, data=files.text, resume_from_checkpoint="last")
    assert "train_loss" not in (tmp_path / "results.json").read_text() + (tmp_path / "README.md").read_text()


def test_regression_trains_in_bfloat16(files, tmp_path):
    options = {"task": "regression", "dtype": "bfloat16", "data": files.scores, "eval_data": files.scores}
    assert run(tmp_path, model=files.llama, **options)["eval_mse"] < 1.25  # that of the zero head it starts with


def test_the_causal_recipe_lowers_perplexity_and_saves_no_pickle(files, tmp_path):
    data = {"data": files.documents, "eval_data": files.documents, "gradient_accumulation_steps": 1}
    results = run(tmp_path, RECIPES / "causal_lm.yaml", model=files.llama, **data, max_steps=12, learning_rate=1e-2)
    assert results["eval_perplexity"] < 100  # of 259 tokens
    assert changed(files.llama, tmp_path) == trainable(tmp_path)
    assert not [*tmp_path.glob("*.bin"), *tmp_path.glob("*.pt")]
    assert AutoConfig.from_pretrained(tmp_path).use_cache


def test_the_splat_recipe_changes_the_splat_layers_alone(files, tmp_path):
    run(tmp_path, RECIPES / "splat_only.yaml", model=files.llama, data=files.text, max_steps=3)
    assert changed(files.llama, tmp_path) == {name for name in trainable(tmp_path) if ".splat." in name} != set()


def test_the_lora_recipe_saves_a_merged_model_that_equals_its_adapter(files, tmp_path):
    from peft import PeftModel

    run(tmp_path, RECIPES / "lora.yaml", model=files.llama, data=files.documents, max_steps=3, learning_rate=1e-2)
    assert changed(files.llama, tmp_path) == {
        name for name in trainable(tmp_path) if ".splat." in name or "_proj" in name
    }
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(files.llama), tmp_path / "adapter")
    tokens = torch.arange(3, 43)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(tokens).logits, adapted(input_ids=tokens).logits, atol=1e-4, rtol=1e-4)


def test_lora_targets_may_be_separated_by_commas(files, tmp_path):
    (tmp_path / "recipe.yaml").write_text("tune: lora\nlora_targets: q_proj, v_proj\n")
    run(tmp_path / "out", tmp_path / "recipe.yaml", model=files.llama, data=files.text)
    names = changed(files.llama, tmp_path / "out")
    assert {name.split(".")[-2] for name in names if ".splat." not in name} == {"q_proj", "v_proj"}


def test_a_lora_trained_on_bfloat16_weights_is_saved_whole(files, tmp_path):
    run(tmp_path, model=files.llama, data=files.text, tune="lora", dtype="bfloat16", learning_rate=1e-4)
    name, adapter = "model.layers.0.mlp.up_proj", load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).get_submodule(name).weight
    update = saved - weights(files.llama)[f"{name}.weight"].bfloat16()
    assert (update - 2 * up @ down).norm() < 0.01 * update.norm()
    gate = "model.layers.0.self_attn.splat.gate_bias"  # near 3, where bfloat16 has steps of 0.016
    assert (weights(tmp_path)[gate] != weights(files.llama)[gate].bfloat16()).all()


def test_a_model_that_also_reads_images_trains_on_text_and_keeps_its_processor(tmp_path, capsys):
    source, data = tmp_path / "source", tmp_path / "row.jsonl"
    for part in (tiny_converted("llava", AutoModelForImageTextToText), tiny_tokenizer()):
        part.save_pretrained(source)
    (source / "processor_config.json").write_text('{"patch_size": 6}')
    data.write_text(json.dumps({"text": "x" * 31}))
    results = run(tmp_path / "out", model=source, data=data, eval_data=data, tune="lora")
    assert (tmp_path / "out" / "processor_config.json").read_text() == '{"patch_size": 6}'
    assert (names := changed(source, tmp_path / "out")) and all("language_model" in name for name in names)
    capsys.readouterr()
    main(["eval", str(tmp_path / "out"), "--data", str(data), "--length", "32", "--json"])
    scores = json.loads(capsys.readouterr().out)["model"]
    assert scores["perplexity"]["32"] == pytest.approx(results["eval_perplexity"], rel=1e-4)


def test_a_chat_is_trained_on_the_assistants_turns_unless_told_otherwise(files, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}<eos>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "Sky?", "completion": "Blue"}))
    data = {"data": tmp_path / "chats.jsonl", "tokenizer": tmp_path / "tokenizer", "max_steps": 1}
    tokens = tokenizer("user:Sky?<eos>assistant:Blue<eos>", return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(files.llama)(tokens).logits
    losses = torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:], reduction="none")
    for only, scored in ((None, losses[-5:]), (False, losses)):
        loss = run(tmp_path / str(only), model=files.llama, **data, assistant_only=only)["train_loss"]
        assert loss == pytest.approx(scored.mean().item(), rel=1e-4)


def test_native_models_train_from_a_config_and_then_from_their_checkpoint(files, tmp_path):
    scratch = {"config": NATIVE, "tokenizer": files.llama, "data": files.text, "eval_data": files.text}
    scratch |= {"max_steps": 10, "learning_rate": 1e-2}
    assert run(tmp_path / "decoder", RECIPES / "pretrain.yaml", **scratch)["eval_loss"] < 5  # from ln 259 = 5.56
    assert run(tmp_path / "encoder", RECIPES / "masked_lm.yaml", **scratch)["eval_loss"] < 5
    scores = {"model": tmp_path / "encoder", "data": files.scores, "eval_data": files.scores}
    scores |= {"max_steps": 15, "learning_rate": 1e-2, "max_length": 64}
    assert run(tmp_path / "scores", RECIPES / "regression.yaml", **scores, tune="lora")["eval_mse"] < 0.5  # from 1.25
    assert AutoConfig.from_pretrained(tmp_path / "scores").num_labels == 1
    with pytest.raises(ValueError, match="would see its targets"):
        run(tmp_path / "wrong", model=tmp_path / "encoder", data=files.text)


@pytest.mark.parametrize("tune", ["softmax", "full", "splat", "lora"])
def test_a_decoder_learns_string_labels_and_eval_agrees(files, tmp_path, capsys, tune):
    model = files.llama
    if tune == "softmax":
        model, tune = tmp_path / "teacher", "full"
        tiny_host("llama").save_pretrained(model)
        tiny_tokenizer().save_pretrained(model)
    data = {"data": files.classes, "eval_data": files.classes, "max_length": 40, "per_device_train_batch_size": 8}
    data |= {"max_steps": 20, "learning_rate": 1e-2, "tune": tune}
    results = run(tmp_path / "out", RECIPES / "classification.yaml", model=model, **data)
    assert results["eval_accuracy"] > 0.8
    assert AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "negative", 1: "positive"}
    capsys.readouterr()
    main(["eval", str(tmp_path / "out"), "--data", str(files.classes), "--json"])
    assert json.loads(capsys.readouterr().out)["model"]["accuracy"] == results["eval_accuracy"]


@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_accumulating_two_batches_equals_one_of_twice_the_size(files, tmp_path, task):
    common = {"model": files.llama, "task": task, "data": files.classes, "optim": "sgd", "max_grad_norm": 0}
    common |= {"learning_rate": 0.05}
    run(tmp_path / "one", **common, per_device_train_batch_size=8)
    run(tmp_path / "two", **common, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    assert largest_difference(tmp_path / "one", tmp_path / "two") < 1e-5


def test_the_best_checkpoint_becomes_the_final_model(files, tmp_path):
    # Taking the highest loss as the best makes the first checkpoint win.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "per_device_eval_batch_size": 64}
    run(tmp_path, model=files.plain, data=files.text, eval_data=files.text, **best, **steps)
    assert largest_difference(tmp_path, tmp_path / "checkpoint-1") == 0
    assert largest_difference(tmp_path, tmp_path / "checkpoint-2") > 0


KILL_WHILE_SAVING = """
import os, signal, sys
from transformers import Trainer
from splat_hf.cli import main

save = Trainer._save_rng_state
Trainer._save_rng_state = lambda self, to: os.kill(os.getpid(), signal.SIGKILL) if to.endswith("-4") else save(self, to)
main(["train", *sys.argv[1:]])
"""


def test_a_run_killed_while_saving_resumes_to_the_same_weights(files, tmp_path):
    # The warm-up and Muon each carry something across the break.
    options = {"model": files.gpt_neox, "data": files.documents, "max_steps": 6, "save_steps": 2}
    options |= {"muon": True, "address_warmup_steps": 5}
    killed = python("-c", KILL_WHILE_SAVING, *flags(**SMALL | options, output_dir=tmp_path / "broken"), check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (tmp_path / "broken" / "checkpoint-4").is_dir()
    kept = (tmp_path / "broken" / "checkpoint-2" / "model.safetensors").stat().st_mtime_ns
    run(tmp_path / "broken", **options, resume_from_checkpoint="last")
    run(tmp_path / "whole", **options)
    assert (tmp_path / "broken" / "checkpoint-2" / "model.safetensors").stat().st_mtime_ns == kept
    assert largest_difference(tmp_path / "broken", tmp_path / "whole") == 0


@pytest.mark.parametrize(
    "options",
    [
        {"streaming": True, "per_device_train_batch_size": 32, "max_length": 40},  # past the end of the file
        {"tune": "lora"},
        {"model": "plain"},
        {"tune": "splat", "task": "classification"},
        {"task": "masked_lm", "model": None, "config": NATIVE},
    ],
    ids=["stream", "lora", "plain", "splat", "masked"],
)
def test_resuming_equals_an_unbroken_run(files, tmp_path, options):
    if options.get("model") == "plain":
        options = {"model": files.plain}
    common = {"model": files.llama, "tokenizer": files.llama, "data": files.classes, "max_steps": 5, "save_steps": 3}
    run(tmp_path / "whole", **common | options)
    shutil.copytree(tmp_path / "whole" / "checkpoint-3", tmp_path / "resumed" / "checkpoint-3")
    shutil.copytree(tmp_path / "whole" / "checkpoint-5", tmp_path / "resumed" / "checkpoint-5")
    (tmp_path / "resumed" / "checkpoint-5" / "trainer_state.json").write_text('{"best_')  # killed while writing it
    run(tmp_path / "resumed", **common | options, resume_from_checkpoint="last")
    assert largest_difference(tmp_path / "whole", tmp_path / "resumed") == 0
