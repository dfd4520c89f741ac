"""Settings that a stock model's config or `from_pretrained` takes."""

import copy
import io
import math

import pytest
import torch
import transformers
from datasets import Dataset
from lm_eval.models.utils import resolve_max_length
from peft import LoraConfig, get_peft_model
from tiny import tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer
from workflow import QUIET

from splat_hf import SplatConfig, convert

NATIVE = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2}


@pytest.fixture(scope="module", params=["converted", "native"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = (
        tiny_converted() if request.param == "converted" else AutoModelForCausalLM.from_config(SplatConfig(**NATIVE))
    )
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_gradient_checkpointing_on_the_config_turns_it_on_and_is_not_saved(folder, auto):
    config = AutoConfig.from_pretrained(folder)
    config.gradient_checkpointing = True
    model = auto.from_pretrained(folder, config=config)
    assert any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    assert "gradient_checkpointing" not in model.config.to_json_string()


@pytest.mark.parametrize(("asked", "read"), [(None, "sdpa"), ("eager", "eager")])
def test_the_attention_kernel_reads_back(folder, asked, read):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=asked)
    assert model.config._attn_implementation == read
    trunk = AutoModel.from_pretrained(folder, config=model.config)
    ids = tokens(1, 30)
    assert_close(trunk(ids).last_hidden_state, model.base_model(ids).last_hidden_state)
    assert "_read_by_host" not in trunk.config.to_json_string()


@pytest.mark.parametrize("asked", [{"tp_size": 2}, {"distributed_config": {"tp_size": 2}}])
def test_tensor_parallelism_is_refused_at_load(folder, asked):
    with pytest.raises(ValueError, match="no tensor or pipeline parallelism"):
        AutoModelForCausalLM.from_pretrained(folder, **asked)


def test_a_native_config_states_a_length_and_takes_another(tmp_path):
    assert resolve_max_length(SplatConfig(**NATIVE)) > 1_000_000
    SplatConfig(**NATIVE, max_position_embeddings=8192).save_pretrained(tmp_path)
    assert resolve_max_length(AutoConfig.from_pretrained(tmp_path)) == 8192
    with pytest.raises(ValueError, match="`max_position_embeddings` is 0"):
        SplatConfig(**NATIVE, max_position_embeddings=0)


def test_a_copy_of_the_training_arguments_keeps_the_token_that_their_pickle_loses(tmp_path):
    tiny_converted().train()
    args, file = TrainingArguments(tmp_path, hub_token="made-up", use_cpu=True, seed=7), io.BytesIO()
    for duplicate in (args, copy.copy(args), copy.deepcopy(args)):
        torch.save(duplicate, file)
        assert duplicate.hub_token == "made-up"
    assert b"made-up" not in file.getvalue()
    torch.save(args, tmp_path / "args.bin")
    loaded = torch.load(tmp_path / "args.bin", weights_only=False)
    assert (loaded.hub_token, loaded.seed) == (None, 7)


def test_trl_never_takes_the_teacher_as_a_conversions_reference(tmp_path):
    for part in (tiny_host(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "teacher")
    model, settings = convert(tmp_path / "teacher", window=4, slots=0), QUIET | {"bf16": False, "max_steps": 1}
    rows = Dataset.from_list([{"prompt": "The film was", "chosen": " very good", "rejected": " so bad"}] * 8)
    given = {"train_dataset": rows, "processing_class": tiny_tokenizer()}
    with pytest.raises(OSError, match="call save_pretrained"):
        DPOTrainer(model, args=DPOConfig(tmp_path, **settings), **given)
    with pytest.raises(OSError, match="call save_pretrained"):
        DPOTrainer(model, args=DPOConfig(tmp_path, **settings), train_dataset=rows)
    with pytest.raises(OSError, match="call save_pretrained"):
        GRPOTrainer(model, lambda **_: [0.0], GRPOConfig(tmp_path, beta=0.1, **settings), **given)

    Trainer(model, TrainingArguments(tmp_path, **settings)).create_model_card()
    assert "in memory" not in (tmp_path / "README.md").read_text()
    model.save_pretrained(tmp_path / "out")
    assert "in memory" not in (tmp_path / "out" / "config.json").read_text()
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"), args=DPOConfig(tmp_path, **settings), **given
    )
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


def trained_adapter(base, folder):
    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["splat"], init_lora_weights=False)
    model = get_peft_model(base, settings)
    for weight in model.parameters():
        weight.data += 0.1 * weight.requires_grad
    model.save_pretrained(folder)
    return model.eval()


def test_transformers_own_loader_loads_an_adapters_splat_weights_or_refuses(tmp_path):
    tiny_converted().save_pretrained(tmp_path / "base")
    trained = trained_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    try:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    except ValueError as error:
        assert transformers.__version__.startswith("5.17.") and "PeftModel.from_pretrained" in str(error)
    else:
        assert_close(loaded(tokens(1, 30)).logits, trained(tokens(1, 30)).logits)


def test_an_adapter_with_splat_weights_that_the_model_has_no_place_for_is_refused(tmp_path):
    trained_adapter(tiny_converted(softmax_layers=[]), tmp_path)
    with pytest.raises(ValueError, match=r"skipped \d+ of this adapter's trained weights"):
        tiny_converted(softmax_layers=[1]).load_adapter(str(tmp_path))
