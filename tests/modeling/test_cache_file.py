"""`save_cache` and `load_cache`."""

import copy
import resource

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tiny import run_without_package, tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.modeling import cache_file
from splat_hf.modeling.cache import carried_cache

IDS = tokens(2, 60)
MASK = torch.ones_like(IDS).index_put((torch.tensor(1), torch.tensor([0, 1, 2, 43])), torch.tensor(0))

ELSEWHERE = """
import torch, transformers

ids, mask = torch.load("inputs.pt")
for name in ("converted", "native"):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    cache = model.load_cache(f"{name}.safetensors")
    torch.save(model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=9), f"{name}.pt")
    model.save_cache(cache, f"{name}.safetensors")
"""


def native(count=3):
    torch.manual_seed(0)
    layers = ["linear_attention", "deltaformer_attention", "full_attention"][:count]
    config = SplatConfig(vocab_size=259, hidden_size=16, layer_types=layers, initializer_range=0.3)
    return SplatForCausalLM(config).eval()


@torch.no_grad()
def read(model, start, stop, cache=None, **inputs):
    """The logits of these tokens, and the cache after them."""
    inputs = {name: value[:, start:stop] for name, value in inputs.items()} | {"attention_mask": MASK[:, :stop]}
    if cache is not None:
        inputs |= dict.fromkeys(carried_cache(model(IDS[:, :1], use_cache=True)), cache)
    output = model(IDS[:, start:stop], use_cache=True, **inputs)
    return output.logits, *carried_cache(output).values()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("conversation"), tiny_converted()
    model.save_pretrained(folder)
    model.save_cache(read(model, 0, 40)[1], folder / "chat.safetensors")
    return folder, model, folder / "chat.safetensors"


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("seen", [4, 40])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt2", "native", "native splat"])
def test_a_saved_batch_goes_on_as_an_unbroken_one(tmp_path, kind, seen, static):
    if kind.startswith("native"):
        model = native(1 if "splat" in kind else 3)
    else:  # with these slots, some heads are full and others still grow
        model = tiny_converted(kind, softmax_layers=[0], slots=30 if kind == "llama" else 3)
    # A native softmax layer remembers that a second document began.
    inputs = {"position_ids": torch.arange(60).remainder(30).expand(2, -1)} if kind == "native" else {}
    cache = read(model, 0, seen, StaticCache(model.config, max_cache_len=64) if static else None, **inputs)[1]
    read(model, seen, seen + 1, cache, **inputs)  # a step leaves a plan for the next ones
    seen += 1
    model.save_cache(cache, tmp_path / "chat.safetensors")
    loaded = copy.deepcopy(model).load_cache(tmp_path / "chat.safetensors")
    (tmp_path / "chat.safetensors").write_bytes(b"")
    assert type(loaded) is type(cache) and loaded.get_seq_length() == seen
    for start, stop in ((seen, seen + 1), (seen + 1, 60)):
        assert_close(*(read(model, start, stop, each, **inputs)[0] for each in (loaded, cache)), atol=1e-4, rtol=1e-4)


def test_a_conversation_goes_on_in_another_process_and_folder_without_the_package(saved, tmp_path):
    expected = {}
    for name, model in {"converted": saved[1], "native": native()}.items():
        model.save_pretrained(tmp_path / name)
        cache = DynamicCache(config=model.config)
        model.generate(IDS[:, :40], attention_mask=MASK[:, :40], past_key_values=cache, max_new_tokens=1)
        model.save_cache(cache, tmp_path / f"{name}.safetensors")
        expected[name] = model.generate(IDS, attention_mask=MASK, max_new_tokens=9, do_sample=False)
    torch.save((IDS, MASK), tmp_path / "inputs.pt")
    run_without_package(ELSEWHERE, tmp_path)
    for name, model in {"converted": saved[1], "native": native()}.items():
        assert torch.equal(torch.load(tmp_path / f"{name}.pt"), expected[name])
        assert model.load_cache(tmp_path / f"{name}.safetensors").get_seq_length() == 68


def test_an_empty_cache_and_one_in_bf16_come_back(tmp_path):
    model = tiny_converted().bfloat16()
    model.save_cache(DynamicCache(config=model.config), tmp_path / "chat")
    logits, cache = read(model, 0, 40, model.load_cache(tmp_path / "chat"))
    assert torch.equal(logits, read(model, 0, 40)[0])
    model.save_cache(cache, tmp_path / "chat")
    assert torch.equal(read(model, 40, 60, model.load_cache(tmp_path / "chat"))[0], read(model, 40, 60, cache)[0])


def test_an_offloaded_model_opens_the_file(saved, tmp_path):
    folder, model, file = saved
    places = dict.fromkeys(["lm_head", *(f"model.{name}" for name in ("embed_tokens", "norm", "rotary_emb"))], "cpu")
    places |= {"model.layers.0": "disk", "model.layers.1": "disk", "model.layers.2": "cpu"}
    offloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path)
    assert_close(*(read(each, 40, 60, each.load_cache(file))[0] for each in (offloaded, model)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"slots": 5}, "slots=3, and this one 5"), ({"window": 5}, "window=4"), ({"dtype": "bfloat16"}, "dtype=")],
)
def test_another_budget_is_refused_by_name(saved, options, message):
    with pytest.raises(ValueError, match=f"chat.safetensors is from another model: it has {message}"):
        AutoModelForCausalLM.from_pretrained(saved[0], **options).load_cache(saved[2])


def test_another_model_is_refused_even_for_one_bit_of_one_weight(saved):
    tuned = copy.deepcopy(saved[1])
    tuned.model.layers[1].mlp.up_proj.weight.data.view(torch.int32)[7, 5] ^= 1
    for other, name in ((tuned, "weights"), (tiny_converted("qwen3"), "model_type"), (native(), "model_type")):
        with pytest.raises(ValueError, match=f"another model: it has {name}="):
            other.load_cache(saved[2])


def test_a_newer_format_is_refused_by_name(saved, tmp_path, monkeypatch):
    _, model, file = saved
    cache, newer = model.load_cache(file), cache_file.CACHE_VERSION + 1
    with monkeypatch.context() as patch:
        patch.setattr(cache_file, "CACHE_VERSION", newer)
        model.save_cache(cache, tmp_path / "chat")
    with pytest.raises(ValueError, match=f"newer cache format {newer}"):
        model.load_cache(tmp_path / "chat")


def test_a_damaged_file_is_refused(saved, tmp_path):
    _, model, file = saved
    whole = file.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(0, len(whole[:start].rstrip()), 11), *range(start, len(whole), 97)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for contents in (b"", whole[:100], whole[:-1], *flipped):
        (tmp_path / "chat").write_bytes(contents)
        with pytest.raises(ValueError, match="chat is damaged"):
            model.load_cache(tmp_path / "chat")
    save_file({"weight": torch.ones(1)}, tmp_path / "chat")
    with pytest.raises(ValueError, match="is not a file of `save_cache`"):
        model.load_cache(tmp_path / "chat")


def test_a_failed_save_leaves_the_older_file_whole(saved, tmp_path):
    _, model, file = saved
    (tmp_path / "chat").write_bytes(file.read_bytes())
    for wrong, message in ((None, "holds a NoneType"), (read(tiny_host(), 0, 9)[1], "another model's")):
        with pytest.raises(ValueError, match=message):
            model.save_cache(wrong, tmp_path / "chat")
    cache, limits = read(model, 0, 50)[1], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # as on a full disk
    try:
        with pytest.raises(SafetensorError, match="too large"):
            model.save_cache(cache, tmp_path / "chat")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [file.read_bytes()]
