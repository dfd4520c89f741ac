"""What every converted decoder must do, whatever its family."""

import copy
import functools

import pytest
import torch
from tiny import DECODERS, PAD, tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import DynamicCache, pipeline

from splat_hf import convert
from splat_hf.modeling.cache import cache_bytes, carried_cache

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
pytestmark = pytest.mark.usefixtures("no_grad")
GREEDY = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False}


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=DECODERS)
def model(request):
    return tiny_converted(request.param)


def positions(mask):
    return (mask.long().cumsum(dim=1) - 1).clamp_min(0)


@pytest.mark.parametrize("family", DECODERS)
def test_within_the_window_it_is_the_teacher_and_beyond_it_is_not(family):
    teacher, model, ids = tiny_host(family), tiny_converted(family, window=24, sinks=0), tokens(2, 40)
    got, want = model(ids).logits, teacher(ids).logits
    close(got[:, :24], want[:, :24])
    assert (got[:, 24:] - want[:, 24:]).abs().max() > 0.05


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_padded_row_equals_its_run_alone_even_with_nan_in_the_padding(model, side, dtype):
    ids, lengths = tokens(3, 40), torch.tensor([[3], [11], [40]])
    live = torch.arange(40) < lengths
    live = live.flip(1) if side == "left" else live
    embeds = model.get_input_embeddings()(ids).masked_fill(~live[..., None], torch.nan)
    logits = model(inputs_embeds=embeds, attention_mask=live.to(dtype), position_ids=positions(live)).logits
    assert logits.isfinite().all()
    for row in range(3):
        close(logits[row, live[row]], model(ids[row, live[row]][None]).logits[0])


def test_a_second_turn_with_pads_in_the_middle_equals_the_turns_without_them(model):
    if "sliding_attention" in getattr(model.config, "layer_types", ()):
        # A host's own window counts pads, so here it covers them all.
        model = tiny_converted(host=tiny_host(model.config.backbone_config.model_type, sliding_window=64))
    ids, live = tokens(2, 36), torch.ones(2, 36, dtype=torch.long)
    live[0, :3] = live[0, 15:22] = live[1, 13:17] = live[1, 33] = 0
    cache, logits = {}, []
    for first, end in [(0, 15), (15, 32), (32, 33), (33, 34), (34, 35), (35, 36)]:
        inputs = {"attention_mask": live[:, :end], "position_ids": positions(live)[:, first:end]}
        output = model(ids[:, first:end], **inputs, **cache, use_cache=True)
        cache = carried_cache(output)
        logits.append(output.logits)
    for row, mask in enumerate(live.bool()):
        close(torch.cat(logits, dim=1)[row, mask], model(ids[row, mask][None]).logits[0])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_packed_documents_do_not_see_each_other(model, masked, use_cache):
    ids, position_ids = tokens(1, 46), torch.cat([torch.arange(21), torch.arange(25)])[None]
    mask = torch.ones(1, 46) if masked else None
    inputs = {"position_ids": position_ids[:, :45], "attention_mask": mask[:, :45] if masked else None}
    output, alone = model(ids[:, :45], **inputs, use_cache=use_cache), model(ids[:, 21:]).logits
    close(output.logits[:, 21:], alone[:, :-1])
    if use_cache:
        step = model(ids[:, 45:], position_ids=position_ids[:, 45:], attention_mask=mask, **carried_cache(output))
        close(step.logits, alone[:, -1:])


def test_editing_a_token_changes_nothing_before_it(model):
    ids = tokens(1, 80)
    edited = ids.clone()
    edited[0, 41] = PAD - 1 - ids[0, 41]
    before, after = model(ids).logits, model(edited).logits
    close(before[:, :41], after[:, :41], atol=1e-5)
    assert not torch.allclose(before[:, -1], after[:, -1], atol=1e-5)


@pytest.mark.parametrize("sizes", [[7, 5, 1, 20], [1] * 12 + [9]])
def test_pieces_through_the_cache_equal_one_pass(model, sizes):
    ids, cache, logits = tokens(2, sum(sizes)), {}, []
    for piece in ids.split(sizes, dim=1):
        output = model(piece, **cache, use_cache=True)
        cache = carried_cache(output)
        logits.append(output.logits)
    close(torch.cat(logits, dim=1), model(ids).logits)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 3}]
)
def test_generating_from_a_left_padded_batch_is_the_same_without_a_cache(model, options):
    ids, mask = tokens(2, 14), torch.tensor([[0] * 5 + [1] * 9, [1] * 14])
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(model.generate(ids, attention_mask=mask, use_cache=use_cache, **GREEDY | options))
    assert torch.equal(*results)


def test_a_static_cache_generates_what_a_dynamic_one_does(model):
    inputs = {"input_ids": tokens(2, 14), "attention_mask": torch.tensor([[0] * 5 + [1] * 9, [1] * 14])}
    assert torch.equal(
        model.generate(**inputs, **GREEDY, cache_implementation="static"), model.generate(**inputs, **GREEDY)
    )


def test_a_copied_prompt_cache_serves_several_continuations(model):
    prompt = tokens(1, 20)
    with torch.inference_mode():
        cache = carried_cache(model(prompt, use_cache=True))
    for seed, reused in [(1, copy.deepcopy(cache)), (2, cache)]:
        ids = torch.cat([prompt, tokens(1, seed, seed=seed)], dim=1)
        assert torch.equal(model.generate(ids, **reused, **GREEDY), model.generate(ids, **GREEDY))


def test_prompt_lookup_equals_greedy_decoding(model):
    ids = torch.arange(PAD).flip(0)[None]  # any next token has been seen, so a draft is always made
    assert torch.equal(model.generate(ids, prompt_lookup_num_tokens=4, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize("splat_drafts", [False, True])
def test_assisted_decoding_equals_greedy_decoding(splat_drafts):
    model, ids = tiny_converted(), tokens(1, 15)
    assistant = tiny_converted(window=5) if splat_drafts else tiny_host()
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=5)
    options = GREEDY | {"max_new_tokens": 30}
    assert torch.equal(model.generate(ids, assistant_model=assistant, **options), model.generate(ids, **options))


def test_a_cache_refuses_to_forget_what_it_did_not_record():
    (cache,) = carried_cache(tiny_converted()(tokens(1, 20), use_cache=True)).values()
    with pytest.raises(ValueError, match="deepcopy"):
        cache.crop(-3)


def test_a_cache_made_by_the_user_works_and_one_filled_by_the_teacher_is_refused():
    model, ids = tiny_converted(), tokens(1, 20)
    ((name, foreign),) = carried_cache(tiny_host()(ids, use_cache=True)).items()
    assert torch.equal(model.generate(ids, **{name: DynamicCache()}, **GREEDY), model.generate(ids, **GREEDY))
    with pytest.raises(ValueError, match="filled by a softmax layer"):
        model(ids, **{name: foreign})


def test_with_no_softmax_layer_the_cache_does_not_grow():
    def size(model, length):
        return cache_bytes(*carried_cache(model(tokens(1, length), use_cache=True)).values())

    linear, hybrid = tiny_converted(softmax_layers=[]), tiny_converted()
    assert size(linear, 32) == size(linear, 512) == size(linear, 8192) > 0
    assert size(hybrid, 64) > size(hybrid, 32)


def test_the_text_generation_pipeline_gives_what_generate_gives():
    model, tokenizer = tiny_converted(), tiny_tokenizer()
    expected = model.generate(**tokenizer("a longer prompt", return_tensors="pt"), **GREEDY)
    (result,) = pipeline("text-generation", model, tokenizer=tokenizer)(
        "a longer prompt", return_tensors=True, **GREEDY
    )
    assert result["generated_token_ids"] == expected[0].tolist()


def test_a_hosts_sliding_layers_stay_as_they_are():
    assert convert(tiny_host("gemma2"), softmax_layers=[]).config.splat_layers == [0, 2]
    with pytest.raises(ValueError, match="linear already"):
        convert(tiny_host("mistral", sliding_window=8))


def test_a_4d_mask_is_refused():
    with pytest.raises(ValueError, match="2-D attention_mask"):
        tiny_converted()(tokens(1, 8), attention_mask=torch.zeros(1, 1, 8, 8))
