"""What needs GPUs or DeepSpeed, with stand-ins for them."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from transformers import Trainer, TrainingArguments
from transformers.integrations import deepspeed
from workflow import largest_difference, run

from splat_hf.training import run as running
from splat_hf.training.optimizers import parameter_groups


def test_one_process_that_sees_two_gpus_trains_as_on_one(files, tmp_path, monkeypatch):
    run(tmp_path / "one", model=files.llama, data=files.text)
    monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda self: 2))
    run(tmp_path / "two", model=files.llama, data=files.text)
    assert largest_difference(tmp_path / "one", tmp_path / "two") == 0


class Stage3:
    def is_zero3(self):
        return True


def shard(model):
    """Leave each weight as ZeRO-3 does between uses."""
    for weight in model.parameters():
        weight.ds_shape, weight.data = weight.shape, torch.empty(0)


class Zero3Trainer(Trainer):
    """Ends with empty weights, which it gathers only if DeepSpeed's config allows that."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.plugin = SimpleNamespace(deepspeed_config={"zero_optimization": {"stage": 3}})
        self.is_deepspeed_enabled = True
        self.patch.setattr(type(self.accelerator.state), "deepspeed_plugin", self.plugin)

    def train(self, **settings):
        self.patch.undo()
        self.is_deepspeed_enabled = False
        result = super().train(**settings)
        self.is_deepspeed_enabled = True
        whole = {name: weight.clone() for name, weight in self.model.state_dict().items()}
        shard(self.model)
        if self.plugin.deepspeed_config["zero_optimization"].get("stage3_gather_16bit_weights_on_model_save"):
            self.accelerator.get_state_dict = lambda model: whole
        return result


@pytest.mark.parametrize(("model", "tune"), [("llama", "full"), ("llama", "lora"), ("plain", "full")])
def test_a_model_loads_and_saves_whole_under_zero3(files, tmp_path, monkeypatch, model, tune):
    options = {"model": getattr(files, model), "data": files.text, "tune": tune}
    run(tmp_path / "whole", **options)
    config = Stage3()
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", weakref.ref(config), raising=False)
    monkeypatch.setattr(running, "Trainer", Zero3Trainer)
    with pytest.MonkeyPatch.context() as Zero3Trainer.patch:
        run(tmp_path / "sharded", **options)
    assert largest_difference(tmp_path / "whole", tmp_path / "sharded") == 0


def test_sharded_matrices_keep_their_weight_decay():
    shard(layer := torch.nn.Linear(2, 2))
    assert [group["weight_decay"] for group in parameter_groups(layer, 0.1)] == [0.1, 0.0]
