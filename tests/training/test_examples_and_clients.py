import json
import math
import runpy
import sys

import datasets
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from workflow import ROOT, SMALL, changed, flags


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL and `datasets` report their use to the Hub unless told otherwise."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(name, *arguments, **options):
        argv = [name, *map(str, arguments), *flags(**SMALL | options, output_dir=tmp_path)]
        monkeypatch.setattr(sys, "argv", argv)
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")["trainer"]

    return run


@pytest.mark.parametrize("tune", ["full", "splat", "lora"])
def test_the_causal_example_trains_what_it_is_asked_to(files, example, tmp_path, tune):
    example("train_causal_lm.py", files.llama, files.documents, tune=tune)
    names = changed(files.llama, tmp_path)
    assert any(".splat." in name for name in names)
    assert any("q_proj" in name for name in names) == (tune != "splat")
    assert any("embed_tokens" in name for name in names) == (tune == "full")


def test_the_masked_example_saves_the_encoder_that_it_trained(files, example, tmp_path):
    trainer = example("train_masked_lm.py", files.llama, files.text, hidden_size=32, layers=1)
    assert trainer.state.global_step == 2
    torch.testing.assert_close(AutoModelForMaskedLM.from_pretrained(tmp_path).state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("metric", ["accuracy", "spearman"])
def test_the_classifier_example_scores_its_task(files, example, tmp_path, metric):
    data = [files.classes] * 2 if metric == "accuracy" else [files.scores, files.scores, "--regression"]
    example("train_classifier.py", files.llama, *data, max_steps=30, learning_rate=3e-3, max_length=64)
    # Chance gives an accuracy of 0.5 and a correlation of 0. Two tied scores cap the latter at 0.87.
    assert json.loads((tmp_path / "eval_results.json").read_text())[f"eval_{metric}"] > 0.8


def test_trl_fine_tunes_a_converted_checkpoint(files, example, tmp_path):
    trainer = example("train_with_trl.py", files.llama, files.documents, bf16=False)
    assert type(trainer).__name__ == "SFTTrainer"
    assert math.isfinite(trainer.state.log_history[-1]["train_loss"])
    assert any(".splat." in name for name in changed(files.llama, tmp_path))


def test_lm_eval_scores_a_local_task_as_the_model_does(files, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    text = "the plot was so very good"
    (tmp_path / "my_text.jsonl").write_text(json.dumps({"text": text}))
    monkeypatch.chdir(tmp_path)
    report = simple_evaluate(
        model="hf",
        model_args={"pretrained": str(files.llama), "trust_remote_code": True, "dtype": "float32"},
        tasks=["my_text"],
        task_manager=TaskManager(include_path=str(ROOT / "examples" / "lm_eval"), include_defaults=False),
        device="cpu",
        bootstrap_iters=0,
    )
    tokenizer = AutoTokenizer.from_pretrained(files.llama)
    tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text).input_ids]])
    loss = AutoModelForCausalLM.from_pretrained(files.llama)(tokens, labels=tokens).loss.item()
    assert report["results"]["my_text"]["bits_per_byte,none"] == pytest.approx(loss / math.log(2), rel=1e-4)
