"""Merging a LoRA into a model whose device has no room for it in fp32."""

import torch
from accelerate import dispatch_model
from peft import LoraConfig, LoraModel
from tiny import tiny_converted, tokens
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from splat_hf.training.lora import merged


def adapted(model):
    return LoraModel(model, LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False), "default")


class WideningInPlace(TorchFunctionMode):
    """Counts the numbers that are widened to fp32 on whatever device holds them, without being sent to the CPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and torch.device("cpu") not in args[1:]:
            source = args[0]
            self.count += result.numel() * (isinstance(source, torch.Tensor) and source.dtype == torch.bfloat16)
        return result


def test_no_weight_is_widened_on_its_device():
    adapter = adapted(tiny_converted().bfloat16())
    with WideningInPlace() as widened:
        model = merged(adapter)
    assert widened.count == 0
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_a_merged_model_no_longer_follows_its_device_map():
    torch.manual_seed(0)
    expected = adapted(tiny_converted().bfloat16()).float()(tokens(1, 20)).logits
    model = dispatch_model(tiny_converted().bfloat16(), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    model = merged(adapted(model))
    assert not any(hasattr(module, name) for module in model.modules() for name in ("_hf_hook", "hf_device_map"))
    assert_close(model(tokens(1, 20)).logits, expected, atol=1e-3, rtol=1e-3)
