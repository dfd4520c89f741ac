"""Converted models under autograd, peft and the stock Trainer."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import tiny_converted, tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, Trainer, TrainingArguments

MODELS = [("llama", AutoModelForCausalLM), ("gpt2", AutoModelForCausalLM), ("bert", AutoModelForMaskedLM)]


@pytest.mark.parametrize(("family", "auto"), MODELS)
def test_a_default_forward_trains_every_splat_parameter_even_after_inference_mode(family, auto):
    model, ids = tiny_converted(family, auto), tokens(2, 30)
    with torch.inference_mode():
        model(ids)
    model(ids, labels=ids).loss.backward()
    gradients = [parameter.grad for name, parameter in model.named_parameters() if ".splat." in name]
    assert gradients and all(gradient.abs().max() > 0 for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 20])
def test_a_row_of_padding_gives_finite_logits_and_gradients(dtype, length):
    model, mask = tiny_converted().to(dtype), torch.tensor([[1], [0]]).expand(2, length)
    logits = model(tokens(2, length), attention_mask=mask).logits
    logits.float().mean().backward()
    assert logits.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(("family", "auto"), MODELS)
def test_autocast_stays_close_to_fp32(family, auto):
    model, ids = tiny_converted(family, auto), tokens(2, 30)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(ids, labels=ids)
    output.loss.backward()
    assert_close(output.loss.float(), model(ids, labels=ids).loss, atol=0.05, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("family", "auto"), MODELS)
def test_gradient_checkpointing_gives_the_same_gradients_on_two_steps(family, auto, reentrant):
    def gradients(checkpointing):
        model = tiny_converted(family, auto).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for seed in range(2):
            ids = tokens(2, 30, seed=seed)
            model(ids, attention_mask=ids > 30, labels=ids).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(gradients(True), gradients(False))


def test_lora_on_all_linear_layers_trains_reloads_and_merges(tmp_path):
    config = LoraConfig(target_modules="all-linear", modules_to_save=["splat"], init_lora_weights=False)
    model, ids = get_peft_model(tiny_converted(), config), tokens(2, 30)
    model(ids, labels=ids).loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert all(parameter.grad.abs().max() > 0 for parameter in trained)
    torch.optim.SGD(trained, lr=0.1).step()
    expected = model(ids).logits
    model.save_pretrained(tmp_path)
    merged = PeftModel.from_pretrained(tiny_converted(), tmp_path).merge_and_unload()
    assert_close(merged(ids).logits, expected, atol=1e-4, rtol=1e-4)


def trainer_for(model, folder, **arguments):
    rows = [{"input_ids": row, "labels": row} for row in tokens(8, 24)]
    fixed = {"per_device_train_batch_size": 2, "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    return Trainer(model, TrainingArguments(folder, **fixed, **arguments), train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_two_steps_and_two_resumed_steps_equal_four(family, tmp_path):
    whole, resumed = (
        trainer_for(tiny_converted(family), tmp_path / name, max_steps=4, save_steps=2, learning_rate=1e-2)
        for name in ("whole", "resumed")
    )
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_label_smoothing_shifts_the_labels(tmp_path):
    plain, smoothed = (trainer_for(tiny_converted(), tmp_path, label_smoothing_factor=f).evaluate() for f in (0, 1e-7))
    assert smoothed["eval_loss"] == pytest.approx(plain["eval_loss"], abs=1e-4)
