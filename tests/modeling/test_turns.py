"""A cache is right or refused: whatever is done between calls gives one plain pass, or an error and no change."""

import copy
import functools
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import IMAGE, PAD, tiny_converted, tiny_host, tiny_tokenizer, tokens
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, DynamicCache, PreTrainedTokenizerFast, StaticCache

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.modeling import cache as cache_module
from splat_hf.modeling.cache import carried_cache
from splat_hf.modeling.marks import Row

close = functools.partial(assert_close, atol=2e-4, rtol=2e-4)
LOGITS = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def native():
    torch.manual_seed(0)
    sizes = {"vocab_size": 259, "hidden_size": 32, "initializer_range": 0.3, "pad_token_id": PAD}
    return SplatForCausalLM(SplatConfig(**sizes, layer_types=["full_attention", "linear_attention"])).eval()


def compiled(model):
    model.compile_decoding(backend="eager", mode=None)
    return model


MODELS = {
    "splat": lambda: tiny_converted(softmax_layers=[]),
    "hybrid": lambda: tiny_converted(softmax_layers=[0]),
    "native": native,
}
MORE_MODELS = MODELS | {
    "sliding": lambda: tiny_converted("gemma3_text", softmax_layers=[]),
    "wrapper": lambda: tiny_converted("llava", AutoModelForImageTextToText),
    "no window": lambda: tiny_converted(window=0, sinks=0),
    "compiled": lambda: compiled(tiny_converted(host=tiny_host(num_hidden_layers=1), softmax_layers=[])),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def read(model, ids, **inputs):
    """The logits, and the cache as a keyword argument."""
    output = model(ids, use_cache=True, **inputs)
    return output.logits, carried_cache(output)


def first_turn_that_ends_early(model):
    """The first row ends with its third new token, and the second goes on for twelve."""
    prompt = {"input_ids": tokens(2, 20), "attention_mask": torch.ones(2, 20, dtype=torch.long)}
    end = model.generate(**prompt, max_new_tokens=3, do_sample=False, eos_token_id=None)[0, -1].item()
    first = model.generate(**prompt, max_new_tokens=12, eos_token_id=end, pad_token_id=PAD, **LOGITS)
    assert (first.sequences[0, 23:] == PAD).all() and first.sequences[1, -1] != PAD
    return first


@pytest.mark.parametrize("kind", MORE_MODELS)
def test_a_second_turn_after_one_row_stopped_early_gives_each_rows_result_alone(kind):
    first = first_turn_that_ends_early(model := MORE_MODELS[kind]())
    text, lengths = torch.cat([first.sequences, tokens(2, 5, seed=1)], dim=1), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    second = model.generate(text, attention_mask=text != PAD, max_new_tokens=1, **carried_cache(first), **LOGITS)
    assert lengths == [6]  # nothing is read again
    close(second.logits, model.generate(text, attention_mask=text != PAD, max_new_tokens=1, **LOGITS).logits)
    if kind == "sliding":  # the host's own window counts padding too
        return
    for row, logits in zip(text, second.logits[0], strict=True):
        close(logits, model(row[row != PAD][None]).logits[0, -1])


@pytest.mark.parametrize("hidden", [[], [3, 22]], ids=["the pads shown", "other tokens hidden"])
@pytest.mark.parametrize("kind", [*MODELS, "wrapper"])
def test_generate_follows_a_mask_that_has_changed_for_cached_tokens(kind, hidden):
    first = first_turn_that_ends_early(model := MORE_MODELS[kind]())
    text = torch.cat([first.sequences, tokens(2, 5, seed=1)], dim=1)
    mask = torch.ones_like(text).index_fill(1, torch.tensor(hidden, dtype=torch.long), 0)
    inputs = {"input_ids": text, "attention_mask": mask, "max_new_tokens": 2} | LOGITS
    close(model.generate(**inputs, **carried_cache(first)).logits, model.generate(**inputs).logits)


@pytest.mark.parametrize("kind", MODELS)
def test_forward_refuses_such_a_mask_and_changes_nothing(kind):
    model, ids, mask = MODELS[kind](), tokens(2, 31), torch.ones(2, 31, dtype=torch.long)
    _, cache = read(model, ids[:, :30], attention_mask=mask[:, :30])
    changed = mask.clone()
    changed[1, 7] = 0
    with pytest.raises(ValueError, match="attention_mask has changed for cached tokens of row 1"):
        read(model, ids[:, 30:], attention_mask=changed, **cache)
    close(read(model, ids[:, 30:], attention_mask=mask, **cache)[0], model(ids).logits[:, 30:])


def test_a_chat_with_an_image_is_not_read_again_without_it():
    model, ids = MORE_MODELS["wrapper"](), tokens(1, 31) % IMAGE
    ids[:, 7:23] = IMAGE
    _, cache = read(model, ids[:, :30], pixel_values=torch.ones(1, 3, 24, 24), attention_mask=ids[:, :30] != ids[0, 0])
    with pytest.raises(ValueError, match="columns of padding are: 0 to 0"):
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **cache)


REFUSALS = {
    "covers 1 tokens": lambda model, cache: read(model, tokens(1, 1), attention_mask=torch.ones(1, 1), **cache),
    "not a 4-D one": lambda model, cache: read(model, tokens(1, 1), attention_mask=torch.ones(1, 1, 1, 31), **cache),
    "holds 1 row": lambda model, cache: read(model, tokens(2, 1), **cache),
    "other slots": lambda model, cache: read(tiny_converted(softmax_layers=[0], slots=9), tokens(1, 1), **cache),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refused_call_reaches_no_layer(cause):
    model, ids = MODELS["hybrid"](), tokens(1, 31)
    _, cache = read(model, ids[:, :30])
    with pytest.raises(ValueError, match=cause):
        REFUSALS[cause](model, cache)
    close(read(model, ids[:, 30:], **cache)[0], model(ids).logits[:, 30:])


def test_a_static_cache_with_sliding_layers_refuses_a_crop():
    model, ids = MORE_MODELS["sliding"](), tokens(1, 31)
    cache = dict.fromkeys(read(model, ids[:, :1])[1], held := StaticCache(model.config, max_cache_len=40))
    held.activate_past_recording()
    read(model, ids[:, :30], **cache)
    with pytest.raises(ValueError, match="Use a dynamic cache"):
        held.crop(-5)
    close(read(model, ids[:, 30:], **cache)[0], model(ids).logits[:, 30:])


@pytest.mark.parametrize("kind", ["hybrid", "native"])
def test_with_no_mask_cached_padding_stays_padding_in_every_layer(kind):
    model, ids, mask = MODELS[kind](), tokens(2, 31), torch.arange(31) >= torch.tensor([[0], [9]])
    _, cache = read(model, ids[:, :30], attention_mask=mask[:, :30])
    close(read(model, ids[:, 30:], **cache)[0], model(ids, attention_mask=mask).logits[:, 30:])


def test_the_padding_of_a_cache_follows_its_rows_and_its_file(tmp_path):
    model, ids, mask = MODELS["splat"](), tokens(2, 31), torch.arange(31) >= torch.tensor([[0], [9]])
    _, cache = read(model, ids[:, :30], attention_mask=mask[:, :30])
    ((name, held),) = cache.items()
    held.reorder_cache(torch.tensor([1, 0]))
    model.save_cache(held, tmp_path / "chat")
    cache = {name: model.load_cache(tmp_path / "chat")}
    with pytest.raises(ValueError, match="attention_mask has changed"):
        read(model, ids[:, 30:], attention_mask=mask, **cache)
    got, _ = read(model, ids.flip(0)[:, 30:], attention_mask=mask.flip(0), **cache)
    close(got.flip(0), model(ids, attention_mask=mask).logits[:, 30:])


@pytest.mark.parametrize("seed", range(10))
def test_a_rows_marks_do_not_depend_on_how_its_tokens_arrive_or_are_cropped(seed):
    choose = random.Random(seed).choice
    live, positions = [choose([1, 1, 0]) for _ in range(40)], [choose([0, 3, t, t, t]) for t in range(40)]
    row, seen = Row(), 0
    while seen < 40:
        end = min(seen + choose([1, 2, 9]), 40)
        row = row.after(seen, live[seen:end], positions[seen:end])
        seen = end - choose([0, 0, 1])
        row = row.cropped(seen)
    assert row == Row().after(0, live, positions)
    assert row.last_position(40) == [x for x, is_live in zip(positions, live, strict=True) if is_live][-1]


@pytest.mark.parametrize("kind", MODELS)
def test_a_refused_crop_changes_no_layer(kind):
    model, ids = MODELS[kind](), tokens(1, 31)
    _, cache = read(model, ids[:, :30])
    with pytest.raises(ValueError, match="cannot crop"):
        next(iter(cache.values())).crop(-5)
    close(read(model, ids[:, 30:], **cache)[0], model(ids).logits[:, 30:])


@pytest.mark.parametrize("route", ["forward", "generate"])
@pytest.mark.parametrize("with_config", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_cache_that_records_from_the_start_rolls_back(kind, with_config, route):
    model, ids = MODELS[kind](), tokens(1, 30)
    held = DynamicCache(config=model.config if with_config else None)
    cache = dict.fromkeys(read(model, ids[:, :1])[1], held)
    held.activate_past_recording()
    if route == "generate":
        model.generate(ids, max_new_tokens=4, min_new_tokens=4, **cache)
    else:
        read(model, ids, **cache)
    held.crop(20 - held.get_seq_length())
    close(read(model, ids[:, 20:], **cache)[0], model(ids).logits[:, 20:])


@pytest.mark.parametrize("sizes", [[30, 25], [30, 1, 1, 23], [31, 3, 21]])
@pytest.mark.parametrize("kind", ["splat", "hybrid", "compiled"])
def test_positions_that_restart_above_zero_start_a_document_wherever_a_call_ends(kind, sizes):
    model, ids, positions = MORE_MODELS[kind](), tokens(1, 55), torch.tensor([[*range(2, 32), *range(2, 27)]])
    logits, cache = [], {}
    for part, own in zip(ids.split(sizes, dim=1), positions.split(sizes, dim=1), strict=True):
        found, cache = read(model, part, position_ids=own, **cache)
        logits.append(found)
    close(torch.cat(logits, dim=1)[:, 30:], model(ids[:, 30:], position_ids=positions[:, 30:]).logits)


def with_two_adapters():
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(tiny_converted(), config, adapter_name="a")
    model.add_adapter("b", copy.deepcopy(config))
    return model.eval()


def test_a_cache_and_its_file_belong_to_the_adapter_that_filled_them(tmp_path):
    model, ids = with_two_adapters(), tokens(1, 31)
    _, cache = read(model, ids[:, :30])
    model.save_cache(*cache.values(), tmp_path / "chat")
    model.set_adapter("b")
    with pytest.raises(ValueError, match="from another model"):
        model.load_cache(tmp_path / "chat")
    for use in (
        lambda: model.save_cache(*cache.values(), tmp_path / "chat"),
        lambda: read(model, ids[:, 30:], **cache),
        lambda: model.generate(input_ids=ids, max_new_tokens=1, **cache),
    ):
        with pytest.raises(ValueError, match=r"other adapters: a .* and now b"):
            use()
    model.set_adapter("a")
    with model.disable_adapter(), pytest.raises(ValueError, match="from another model"):
        model.load_cache(tmp_path / "chat")
    for each in (cache, dict.fromkeys(cache, model.load_cache(tmp_path / "chat"))):
        close(read(model, ids[:, 30:], **each)[0], model(ids).logits[:, 30:])


def test_a_cache_belongs_to_the_adapters_that_were_named_for_its_rows():
    model, ids = with_two_adapters(), tokens(2, 31)
    _, cache = read(model, ids[:, :30], adapter_names=["a", "b"])
    with pytest.raises(ValueError, match="other adapters"):
        read(model, ids[:, 30:], adapter_names=["b", "a"], **cache)
    got, _ = read(model, ids[:, 30:], adapter_names=["a", "b"], **cache)
    close(got, model(ids, adapter_names=["a", "b"]).logits[:, 30:])


def test_two_conversations_with_images_keep_their_own_positions(tmp_path):
    model = tiny_converted("qwen2_5_vl", AutoModelForImageTextToText)
    options = {"max_new_tokens": 2, "suppress_tokens": [IMAGE]} | LOGITS

    def begin(side):
        ids = tokens(1, 30) % (IMAGE - 1)
        ids[:, 3], ids[:, 4 : 4 + side**2] = IMAGE - 1, IMAGE
        image = {"pixel_values": torch.ones(4 * side**2, 24), "image_grid_thw": torch.tensor([[1, 2 * side, 2 * side]])}
        return model.generate(ids, mm_token_type_ids=(ids == IMAGE).long(), **image, **options)

    first = begin(4)
    ((name, cache),) = carried_cache(first).items()
    model.save_cache(cache, tmp_path / "first")
    want = model.generate(first.sequences, **{name: copy.deepcopy(cache)}, **options).logits
    loaded = model.load_cache(tmp_path / "first")
    for each in (cache, loaded):
        model.save_cache(*carried_cache(begin(2)).values(), tmp_path / "second")
        model.load_cache(tmp_path / "second")
        close(model.generate(first.sequences, **{name: each}, **options).logits, want)


def test_a_quantized_cache_is_refused_with_what_to_use():
    with pytest.raises(ValueError, match="fewer `slots`"):
        tiny_converted().generate(tokens(1, 5), max_new_tokens=1, cache_implementation="quantized")


def pair_tokenizer():
    """It joins some pairs of letters, so a new letter may change the token before it."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "abcd" for second in "abcd"]
    vocabulary = {symbol: index for index, symbol in enumerate([*letters, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("lookback", [1, cache_module.DRAFT_TOKENS])
def test_a_draft_model_with_another_tokenizer_gives_the_greedy_tokens(lookback, monkeypatch):
    monkeypatch.setattr("splat_hf.modeling.generation.DRAFT_TOKENS", lookback)
    target, tokenizer = tiny_host(), tiny_tokenizer()
    draft = tiny_converted(host=tiny_host(vocab_size=272), softmax_layers=[])
    others = sorted(set(range(259)) - set(tokenizer("abcd").input_ids))
    inputs = {"input_ids": tokenizer("abcdacbd" * 4, return_tensors="pt").input_ids, "suppress_tokens": others}
    inputs |= {"max_new_tokens": 24, "do_sample": False}
    drafting = {"assistant_model": draft, "tokenizer": tokenizer, "assistant_tokenizer": pair_tokenizer()}
    assert torch.equal(target.generate(**inputs, **drafting), target.generate(**inputs))


def test_phi3_drafts_across_its_original_length():
    draft = tiny_converted(host=tiny_host("phi3", original_max_position_embeddings=24), softmax_layers=[])
    target, inputs = tiny_host(), {"input_ids": tokens(1, 18), "max_new_tokens": 16, "do_sample": False}
    assert torch.equal(target.generate(**inputs, assistant_model=draft), target.generate(**inputs))


def test_a_compiled_hybrids_second_turn_names_max_cache_len_and_changes_nothing():
    model = compiled(tiny_converted(host=tiny_host(num_hidden_layers=2), softmax_layers=[0]))
    first = model.generate(tokens(1, 9), max_new_tokens=2, min_new_tokens=2, **LOGITS)
    with pytest.raises(RuntimeError, match="max_cache_len"):
        model.generate(torch.cat([first.sequences, tokens(1, 5)], dim=1), max_new_tokens=2, **carried_cache(first))
    assert [int(layer.get_seq_length()) for layer in next(iter(carried_cache(first).values())).layers] == [10, 10]
