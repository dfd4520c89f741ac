"""Saving and loading native models."""

import pytest
import torch
import transformers
from native_models import DECODERS, KINDS, ids, native
from safetensors.torch import load_file, save_file
from tiny import run_without_package, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

HEAD_KEYS = {
    "AutoModel": set(),
    "AutoModelForMaskedLM": set(),
    "AutoModelForSequenceClassification": {"score.weight"},
    "AutoModelForTokenClassification": {"score.weight", "score.bias"},
    "AutoModelForQuestionAnswering": {"qa_outputs.weight", "qa_outputs.bias"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    for kind in KINDS:
        native(kind).save_pretrained(folder / kind)
    tiny_tokenizer().save_pretrained(folder / "mixed")
    return folder


def test_every_tensor_and_head_loads_without_the_package_and_saves_again(folder):
    autos = {kind: "AutoModelForCausalLM" if kind in DECODERS else "AutoModelForMaskedLM" for kind in KINDS}
    code = f"""
import torch, transformers
from safetensors.torch import save_file
# Before any of the checkpoint's code has run.
assert len(transformers.AutoTokenizer.from_pretrained("mixed", trust_remote_code=False)) == 259
tokens = torch.tensor({ids(1, 11).tolist()})
for kind, auto in {autos}.items():
    model = getattr(transformers, auto).from_pretrained(kind, trust_remote_code=True)
    found = {{name: tensor.clone() for name, tensor in model.state_dict().items()}}
    if kind == "mixed":
        found["generated"] = model.generate(tokens, max_new_tokens=4)
        model.save_pretrained("again")
        model = getattr(transformers, auto).from_pretrained("again", trust_remote_code=True)
        for head in {list(HEAD_KEYS)}:
            other = getattr(transformers, head).from_pretrained(kind, trust_remote_code=True)
            assert other(tokens)[0].isfinite().all()
            assert torch.equal(other.base_model(tokens)[0], model.base_model(tokens)[0])
    save_file(found | {{"logits": model(tokens).logits}}, kind + ".safetensors")
"""
    run_without_package(code, folder)
    for kind in KINDS:
        model = native(kind)
        expected = dict(model.state_dict()) | {"logits": model(ids(1, 11)).logits}
        if kind == "mixed":
            expected["generated"] = model.generate(ids(1, 11), max_new_tokens=4)
        assert_close(load_file(folder / f"{kind}.safetensors"), expected)


@pytest.mark.parametrize("kind", ["mixed", "encoder"])
@pytest.mark.parametrize("auto", HEAD_KEYS)
def test_another_head_misses_only_its_own_keys(folder, kind, auto):
    model, report = getattr(transformers, auto).from_pretrained(folder / kind, output_loading_info=True)
    assert set(report["missing_keys"]) == HEAD_KEYS[auto]
    assert not report["unexpected_keys"]
    assert_close(model.base_model.state_dict(), native(kind).model.state_dict())
    assert all(parameter.abs().max() < 10 for parameter in model.parameters())


def test_a_deltaformer_layer_is_one_again_after_loading(folder):
    layers = AutoModelForCausalLM.from_pretrained(folder / "mixed").model.layers
    kinds = [type(layer.self_attn).__name__ for layer in layers]
    assert kinds == ["CausalSplatAttention", "DeltaFormerAttention", "SoftmaxAttention"]


def test_a_missing_splat_parameter_is_initialised_and_its_neighbours_are_kept(tmp_path):
    model = native("splat")
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.0.self_attn.decay_weight"]
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    model.model.layers[0].self_attn.decay_weight.data.zero_()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_dtype_offload_kernel_choice_and_resizing_keep_the_result(folder, kind, tmp_path):
    auto = AutoModelForCausalLM if kind in DECODERS else transformers.AutoModelForMaskedLM
    tokens = ids(2, 19)
    expected = native(kind)(tokens).logits
    halved = auto.from_pretrained(folder / kind, dtype=torch.bfloat16)(tokens).logits
    assert halved.dtype == torch.bfloat16
    assert (halved - expected).norm() < 0.1 * expected.norm()
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.norm": "cpu", "model.layers": "disk"}
    offloaded = auto.from_pretrained(folder / kind, device_map=places, offload_folder=tmp_path)
    assert offloaded.model.layers[0].self_attn.v_proj.weight.is_meta
    assert_close(offloaded(tokens).logits, expected)
    for kernel in ("eager", "sdpa"):
        model = auto.from_pretrained(folder / kind, attn_implementation=kernel)
        assert_close(model(tokens).logits, expected)
    model.resize_token_embeddings(48, mean_resizing=False)
    assert_close(model(tokens).logits[..., :40], expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
