"""Training on rows that fit a decoder's slots."""

import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import liven, tiny_converted, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache, Trainer, TrainingArguments
from workflow import QUIET, ROOT, changed, run

IDS = tokens(2, 22)


def roomy(family="llama", auto=AutoModelForCausalLM):
    """Each of its heads holds any row of these tests."""
    model = tiny_converted(family, auto, slots=200)
    model.config.slot_shares = [[share + 1 for share in layer] for layer in model.config.slot_shares]
    model.build_layers()
    return liven(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    roomy().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def memory_gradient(model, **inputs):
    model.zero_grad()
    model(**{"input_ids": IDS, "labels": IDS} | inputs).loss.backward()
    maps = [x.grad for name, x in model.named_parameters() if name.endswith("value_map") and "encoder." not in name]
    return min(x.abs().max() for x in maps if x is not None)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "t5", "bart"])
def test_rows_that_fit_the_slots_train_the_memory(family, use_cache):
    model = roomy(family, AutoModelForSeq2SeqLM if family in ("t5", "bart") else AutoModelForCausalLM)
    assert memory_gradient(model.train(), use_cache=use_cache) > 0
    assert memory_gradient(model.eval(), use_cache=use_cache) == 0


def test_the_budget_follows_the_documents_and_not_their_padding_or_packing():
    model, ids = roomy().train(), tokens(1, 22)
    alone = model(ids).logits
    assert not torch.allclose(alone, roomy()(ids).logits, atol=1e-2)
    thrice, live = ids.repeat(1, 3), torch.arange(66)[None] < 22
    assert_close(model(thrice, attention_mask=live).logits[:, :22], alone, atol=1e-4, rtol=1e-4)
    packed = model(thrice, position_ids=torch.arange(22).repeat(1, 3)).logits
    assert_close(packed[:, 44:], alone, atol=1e-4, rtol=1e-4)


def test_rows_that_evict_anyway_keep_the_models_own_budget():
    assert_close(tiny_converted().train()(tokens(2, 40)).logits, tiny_converted()(tokens(2, 40)).logits)


def test_the_switch_a_callers_cache_and_generation_keep_the_whole_budget(saved):
    expected = roomy()(IDS).logits
    assert_close(AutoModelForCausalLM.from_pretrained(saved, scale_budget=False).train()(IDS).logits, expected)
    model = roomy().train()
    assert_close(model(IDS, past_key_values=DynamicCache()).logits, expected)
    assert torch.equal(model.generate(IDS, max_new_tokens=4), roomy().generate(IDS, max_new_tokens=4))
    twin = copy.deepcopy(model)
    twin.config.scale_budget = False
    assert memory_gradient(twin) == 0 < memory_gradient(model)


def test_the_cache_that_a_scaled_pass_made_by_itself_is_refused():
    model = roomy().train()
    with pytest.raises(ValueError, match="training mode"):
        model(IDS, past_key_values=model(IDS, use_cache=True).past_key_values)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_layers_get_their_own_passs_budget(reentrant):
    def gradients(checkpointing):
        model = roomy().train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        losses = [model(ids, labels=ids).loss for ids in (IDS, IDS[:, :14])]
        with torch.no_grad():
            model(IDS, past_key_values=DynamicCache())
        sum(losses).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(gradients(True), gradients(False))


def test_the_splat_layers_that_peft_copies_are_scaled_too():
    model = get_peft_model(roomy(), LoraConfig(target_modules=["q_proj"], modules_to_save=["splat"]))
    assert memory_gradient(model.train()) > 0


def test_a_plain_trainer_changes_the_memory_and_resumes_to_the_same_weights(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in tokens(16, 22)]
    whole, resumed = (
        Trainer(roomy(), TrainingArguments(tmp_path / name, max_steps=2, save_steps=1, **QUIET), train_dataset=rows)
        for name in ("whole", "resumed")
    )
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-1"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    name = "model.layers.0.self_attn.splat.value_map"
    assert not torch.equal(whole.model.get_parameter(name), roomy().get_parameter(name))


def test_trl_scales_supervised_training_and_not_a_comparison_with_a_reference(saved, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    settings = QUIET | {"max_steps": 1, "bf16": False, "save_strategy": "no"}
    row = {"prompt": "A question, ", "chosen": "a good answer", "rejected": "a bad one"}
    model = AutoModelForCausalLM.from_pretrained(saved)
    trainer = DPOTrainer(model, args=DPOConfig(tmp_path, **settings), train_dataset=Dataset.from_list([row]))
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)

    model, rows = AutoModelForCausalLM.from_pretrained(saved), Dataset.from_list([{"text": "A question, an answer"}])
    SFTTrainer(model, args=SFTConfig(tmp_path, **settings), train_dataset=rows).train()
    name = "model.layers.0.self_attn.splat.value_map"
    assert not torch.equal(model.get_parameter(name), roomy().get_parameter(name))


def test_the_splat_only_recipe_changes_the_splat_layers(saved, files, tmp_path):
    run(tmp_path, ROOT / "examples/recipes/splat_only.yaml", model=saved, data=files.text, max_length=22)
    assert any(name.endswith("value_map") for name in changed(saved, tmp_path))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tune": "splat", "max_length": 6}, "longest document in a row has 6 tokens"),
        ({"tune": "splat", "scale_budget": False}, "Leave --scale_budget on"),
        ({"tune": "splat", "max_length": 6, "streaming": True}, "No weight changed"),
        ({"learning_rate": 0}, "No weight changed"),
    ],
)
def test_a_run_that_changes_nothing_is_an_error(saved, files, tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(tmp_path, model=saved, data=files.text, **options)
    assert not (tmp_path / "model.safetensors").exists()
