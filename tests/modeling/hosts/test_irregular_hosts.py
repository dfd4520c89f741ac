"""Hosts that have no row in the table: other decoders, wrappers, encoder-decoders and encoders of any input."""

import copy
import functools

import pytest
import torch
import transformers
from tiny import IMAGE, PAD, run_without_package, tiny_converted, tiny_host, tiny_tokenizer, tokens
from torch.testing import assert_close
from transformers import AutoConfig

from splat_hf import SplatConfig, convert
from splat_hf.modeling.cache import cache_bytes, carried_cache
from splat_hf.modeling.hosts.sites import attention_modules

close = functools.partial(assert_close, atol=2e-4, rtol=2e-4)
GREEDY = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
DECODERS, WRAPPERS = ["cohere", "glm4", "smollm3", "gpt_oss"], ["gemma3", "llava", "mistral3", "qwen2_5_vl"]
SEQ2SEQ = ["t5", "bart", "whisper"]
HEADS = dict.fromkeys(DECODERS, "ForCausalLM") | dict.fromkeys(WRAPPERS, "ForImageTextToText")
HEADS |= {"t5": "ForSeq2SeqLM", "bart": "ForSeq2SeqLM", "whisper": "ForSpeechSeq2Seq", "electra": "ForPreTraining"}
HEADS |= dict.fromkeys(["dinov2", "clip", "clip_text_model", "clip_vision_model"], "") | {"wav2vec2": "ForCTC"}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def auto(family):
    return getattr(transformers, f"AutoModel{HEADS[family]}")


@functools.cache
def teacher(family):
    host = tiny_host(family, auto(family))
    for name, weight in host.named_parameters():
        if name.endswith(("sinks", "relative_attention_bias.weight", "mm_input_projection_weight")):
            weight.data.normal_()
    return host


@functools.cache
def converted(family, **options):
    """An encoder-decoder keeps softmax in one layer of each stack."""
    kept = [1, 3] if family in SEQ2SEQ else [1]
    return unaided(tiny_converted(host=teacher(family), **{"softmax_layers": kept} | options))


def unaided(model):
    """A layer would hand an input that fits it to the host's own attention."""
    for module in attention_modules(model):
        if module.splat is not None:
            module.splat.register_forward_pre_hook(lambda _, x: (*x[:3], x[3]._replace(teacher=None), *x[4:]))
    return model


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def inputs(family, length=40):
    """Two rows. A wrapper's have an image of 16 tokens."""
    ids = tokens(2, length) % (IMAGE - 1)
    if family in WRAPPERS:
        ids[:, 6], ids[:, 7:23] = IMAGE - 1, IMAGE
        image = {"pixel_values": noise(2, 3, 24, 24)}
        if family == "qwen2_5_vl":
            image = {"pixel_values": noise(128, 24), "image_grid_thw": torch.tensor([[1, 8, 8]] * 2)}
        kinds = {"gemma3": "token_type_ids", "qwen2_5_vl": "mm_token_type_ids"}
        marks = {kinds[family]: (ids == IMAGE).long()} if family in kinds else {}
        sizes = {"image_sizes": torch.tensor([[24, 24]] * 2)} if family == "mistral3" else {}
        return {"input_ids": ids} | image | marks | sizes
    image, answer = {"pixel_values": noise(2, 3, 24, 24)}, {"decoder_input_ids": tokens(2, 30, seed=1)}
    return {
        **dict.fromkeys(["t5", "bart"], {"input_ids": ids} | answer),
        **dict.fromkeys(["dinov2", "clip_vision_model"], image),
        "whisper": {"input_features": noise(2, 8, 100)} | answer,
        "wav2vec2": {"input_values": noise(2, 1600)},
        "clip": {"input_ids": ids} | image,
    }.get(family, {"input_ids": ids})


def prompt(family):
    """What `generate` starts from, with padding in the first row."""
    given = {name: x for name, x in inputs(family).items() if name != "decoder_input_ids"}
    live = torch.arange(40) >= torch.tensor([[5], [0]])
    return (
        given
        if family == "whisper"
        else given | {"attention_mask": (live.flip(1) if family in SEQ2SEQ else live).long()}
    )


@pytest.mark.parametrize("family", HEADS)
def test_it_is_its_teacher_when_the_window_covers_the_input_and_not_otherwise(family):
    want = teacher(family)(**inputs(family))[0]
    close(converted(family, window=50)(**inputs(family))[0], want)
    assert (converted(family)(**inputs(family))[0] - want).abs().max() > 1e-2


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "qwen2_5_vl", *SEQ2SEQ])
def test_within_the_window_it_generates_what_its_teacher_does(family):
    given = prompt(family) | GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(**given).logits for model in (converted(family, window=64), teacher(family)))
    close(got, want)


@pytest.mark.parametrize("family", ["glm4", "gpt_oss", "gemma3", "qwen2_5_vl", *SEQ2SEQ])
def test_beams_on_a_padded_batch_are_the_same_without_a_cache_and_for_a_row_alone(family):
    model, given = converted(family), prompt(family)
    beams = GREEDY | {"num_beams": 3, "suppress_tokens": [IMAGE]}  # with no cache, that token would want an image
    found = model.generate(**given, **beams)
    assert torch.equal(found, model.generate(**given, **beams, use_cache=False))
    live = given["attention_mask"][0].bool() if "attention_mask" in given else None
    alone = {name: x[:1, live] if x.shape == (2, 40) else x[: len(x) // 2] for name, x in given.items()}
    assert torch.equal(found[0, -12:], model.generate(**alone, **beams)[0, -12:])


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3", "qwen2_5_vl", "t5"])
def test_a_static_cache_and_drafted_tokens_equal_greedy_decoding(family):
    model, given = converted(family), {name: x[len(x) // 2 :] for name, x in prompt(family).items()}
    if family == "t5":  # Transformers 5.17 gives its cache the encoder's depth, and cannot crop an unused layer
        host = tiny_host("t5", auto("t5"), num_layers=2, decoder_start_token_id=PAD)
        model = unaided(tiny_converted(host=host, softmax_layers=[1, 3]))
    want = model.generate(**given, **GREEDY)
    assert torch.equal(model.generate(**given, **GREEDY, cache_implementation="static"), want)
    assert torch.equal(model.generate(**given, **GREEDY, prompt_lookup_num_tokens=3, max_matching_ngram_size=1), want)


@pytest.mark.parametrize("family", [*DECODERS, "llava", "qwen2_5_vl"])
def test_packed_documents_are_apart_and_rotary_is_relative(family):
    model, ids = converted(family), tokens(1, 60) % IMAGE
    alone = model(ids[:, 21:]).logits
    close(model(ids, position_ids=torch.cat([torch.arange(21), torch.arange(39)])[None]).logits[:, 21:], alone)
    # The memory and the scorers would see a shift if any rotation were left in their inputs.
    close(model(ids[:, 21:], position_ids=torch.arange(39)[None] + 100).logits, alone, atol=1e-3)


def test_an_image_token_of_gemma_sees_its_whole_image_and_nothing_later():
    model, given = converted("gemma3", softmax_layers=()), inputs("gemma3")
    embeds, kinds = model.get_input_embeddings()(given["input_ids"]) + noise(2, 40, 32), given["token_type_ids"]

    def first_changed(edited):
        shift = (torch.arange(40) == edited)[:, None] * noise(32)
        # The first layer is a splat layer, and the sliding layers after it would hide a fault there.
        runs = (
            model(inputs_embeds=x, token_type_ids=kinds, output_hidden_states=True) for x in (embeds, embeds + shift)
        )
        before, after = (run.hidden_states[1][0] for run in runs)
        return ((before - after).abs().amax(dim=1) > 1e-5).nonzero().min()

    assert (first_changed(22), first_changed(23)) == (7, 23)


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrappers_tower_is_left_as_it_is(family):
    names = [module.splat_site.name for module in attention_modules(converted(family))]
    assert len(names) == 3 and all("language_model" in name for name in names)


@pytest.mark.parametrize("family", [*WRAPPERS, *SEQ2SEQ])
def test_its_trunk_loads_from_the_checkpoint_of_its_head(family, tmp_path):
    converted(family).save_pretrained(tmp_path)
    _, found = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not found["missing_keys"] and all("lm_head" in name or "logits" in name for name in found["unexpected_keys"])


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_an_encoder_decoders_own_cache_is_bounded_and_pieces_equal_one_pass(family):
    model, given = converted(family, softmax_layers=()), inputs(family)
    cache, logits, sizes, answer = {}, [], [], tokens(2, 120)
    for piece in answer.split([7, 5, 1, 50, 57], dim=1):
        output = model(**given | {"decoder_input_ids": piece}, use_cache=True, **cache)
        cache = carried_cache(output)
        logits.append(output.logits)
        sizes += [cache_bytes(pair.self_attention_cache) for pair in cache.values()]
    close(torch.cat(logits, dim=1), model(**given | {"decoder_input_ids": answer}).logits)
    assert sizes[-2] == sizes[-1]
    assert [m.splat is None for m in attention_modules(model)] == [m.splat_site.cross for m in attention_modules(model)]


def test_t5_builds_no_bias_for_each_pair():
    model, sizes = converted("t5", softmax_layers=()), []
    table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias
    with table.register_forward_hook(lambda module, args, output: sizes.append(args[0].numel())):
        model.encoder(tokens(1, 300))
    assert sizes == [25]


def test_t5s_kept_layers_equal_the_teachers_on_a_padded_input_of_several_blocks():
    ids, live = tokens(2, 600), torch.arange(600) < torch.tensor([[600], [550]])
    got, want = (m.encoder(ids, live)[0] for m in (converted("t5", softmax_layers=(2, 3, 4)), teacher("t5")))
    close(got[live], want[live])


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_5_vl", "t5", "whisper", "wav2vec2"])
def test_gradients_are_the_teachers_within_the_window_also_with_checkpointing(family):
    model = unaided(tiny_converted(host=teacher(family), window=50))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():  # dropout stays off
        module.training = isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer)
    found, uncached = [], {} if family == "wav2vec2" else {"use_cache": False}
    for each in (model, teacher(family)):
        weights = {name: x for name, x in each.named_parameters() if ".splat." not in name and x.requires_grad}
        with torch.enable_grad():
            loss = each(**inputs(family), **uncached).logits.square().mean()
            found.append(
                dict(zip(weights, torch.autograd.grad(loss, weights.values(), materialize_grads=True), strict=True))
            )
    close(*found, atol=1e-3)


def test_padded_audio_equals_each_clip_alone():
    model, clips = converted("wav2vec2"), noise(2, 1600)
    alone = model(clips[:1, :1000]).logits
    batch = model(clips, attention_mask=(torch.arange(1600) < torch.tensor([[1000], [1600]])).long()).logits
    close(batch[:1, : alone.shape[1]], alone)


def test_whisper_gives_token_timestamps_and_stays_converted():
    model = tiny_converted(host=teacher("whisper"), softmax_layers=[3])
    model.generation_config.alignment_heads, given = [[0, 0], [1, 1]], inputs("whisper")
    before = model(**given).logits
    found = model.generate(given["input_features"], return_token_timestamps=True, **GREEDY)
    assert found["token_timestamps"].shape == found["sequences"].shape
    close(model(**given).logits, before)


@pytest.mark.parametrize("family", ["whisper", "moonshine"])
def test_the_speech_pipeline_gives_what_generate_gives(family):
    model = tiny_converted(family, transformers.AutoModelForSpeechSeq2Seq)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    tokenizer = transformers.WhisperTokenizer(tiny_tokenizer().get_vocab(), [])
    if family == "moonshine":
        extractor, tokenizer = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True), tiny_tokenizer()
    transcribe = transformers.pipeline(
        "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor
    )
    clip, options = noise(8000).numpy(), GREEDY | {"num_beams": 1}
    want = model.generate(**extractor(clip, sampling_rate=16_000, return_tensors="pt"), **options)
    said = transcribe(clip, generate_kwargs=options)["text"]
    assert said == tokenizer.decode(want[0], skip_special_tokens=True) != ""


def test_whisper_reads_a_prompt_as_its_teacher_does():
    given = prompt("whisper") | GREEDY | {"prompt_ids": torch.tensor([7, 8, 9]), "return_dict_in_generate": True}
    got, want = (model.generate(**given).sequences for model in (converted("whisper", window=64), teacher("whisper")))
    assert torch.equal(got, want)


def test_a_loaded_whisper_is_still_known_as_converted():
    model = converted("whisper")
    assert model.config.to_dict()["model_type"] == "splat"
    assert type(auto("whisper").from_config(model.config)) is type(model)
    with pytest.raises(ValueError, match="already converted"):
        convert(model)


def test_whisper_drafts_with_an_assistant_that_hears_the_clip():
    model, given = converted("whisper"), {"input_features": noise(1, 8, 100)} | GREEDY
    assert torch.equal(model.generate(**given, assistant_model=teacher("whisper")), model.generate(**given))


def test_trainer_gives_a_loaded_wrapper_its_teachers_loss(tmp_path):
    converted("llava", window=50).save_pretrained(tmp_path)
    arguments = transformers.TrainingArguments(tmp_path, report_to="none", use_cpu=True, disable_tqdm=True)
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens(2, 8) % IMAGE]
    models = auto("llava").from_pretrained(tmp_path), copy.deepcopy(teacher("llava"))
    close(*(transformers.Trainer(model, arguments).evaluate(rows)["eval_loss"] for model in models))


@pytest.mark.parametrize("head", ["DeiTForImageClassification", "DeiTForImageClassificationWithTeacher"])
def test_of_two_heads_for_one_task_it_keeps_its_teachers(head, tmp_path):
    auto, given = transformers.AutoModelForImageClassification, noise(2, 3, 24, 24)
    host = tiny_host("deit", auto, architectures=[head])
    convert(host).save_pretrained(tmp_path)
    close(unaided(auto.from_pretrained(tmp_path))(given).logits, host(given).logits)


def test_a_host_whose_layers_differ_in_their_settings_saves_and_loads(tmp_path):
    host, ids = tiny_host("gemma4_text"), tokens(2, 20)
    convert(host).save_pretrained(tmp_path)
    close(unaided(transformers.AutoModel.from_pretrained(tmp_path))(ids)[0], host.model(ids)[0])


def test_a_tower_that_shares_the_hosts_config_keeps_its_own_attention():
    depths = {f"{part}_layers": 1 for part in ("encoder", "decoder", "speech_encoder", "t2u_encoder", "t2u_decoder")}
    names = "hidden_size encoder_ffn_dim decoder_ffn_dim speech_encoder_intermediate_size t2u_encoder_ffn_dim"
    widths = dict.fromkeys(f"{names} t2u_decoder_ffn_dim unit_embed_dim upsample_initial_channel".split(), 32)
    config = AutoConfig.for_model("seamless_m4t", vocab_size=64, t2u_vocab_size=32, **depths, **widths)
    host = transformers.AutoModel.from_config(config).eval()
    given = {"input_features": noise(1, 40, 160), "decoder_input_ids": tokens(1, 9) % 32}
    close(unaided(convert(host))(**given).logits, host(**given).logits)


def test_a_saved_conversation_keeps_the_positions_that_its_image_moved(tmp_path):
    model, options = converted("qwen2_5_vl"), GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    first = model.generate(**inputs("qwen2_5_vl"), **options)
    model.save_cache(*carried_cache(first).values(), tmp_path / "chat")
    want = model.generate(first.sequences, **carried_cache(first), **options)
    model.generate(tokens(2, 3) % IMAGE, max_new_tokens=1)  # another conversation, with no image
    cache = dict.fromkeys(carried_cache(first), model.load_cache(tmp_path / "chat"))
    close(model.generate(first.sequences, **cache, **options).logits, want.logits)


def test_each_stack_names_its_own_limit():
    model, given = converted("whisper"), inputs("whisper")
    with pytest.raises(ValueError, match="positions for 448"):
        model(**given | {"decoder_input_ids": tokens(2, 449)})
    camembert = tiny_converted(host=tiny_host("camembert", transformers.AutoModel, max_position_embeddings=300))
    assert camembert(tokens(1, 300 - PAD - 1))[0].isfinite().all()
    with pytest.raises(ValueError, match=f"positions for {300 - PAD - 1}"):
        camembert(tokens(1, 300 - PAD))


def test_no_head_of_whispers_decoder_gets_more_slots_than_it_has_positions():
    config = SplatConfig(AutoConfig.for_model("whisper"), slot_shares=[[1000.0, 1, 1, 1, 1, 1], *[[1.0] * 6] * 3])
    assert (config.slots, config.attached_options().head_slots(config.backbone_config)[0][0]) == (128, 448)


def test_a_config_made_by_hand_is_surveyed_too():
    config = SplatConfig(AutoConfig.for_model("t5", num_layers=3, num_decoder_layers=2), softmax_layers=[0])
    assert (config.splat_layers, config.cached_layers, config.is_encoder_decoder) == ([1, 2, 3, 4], [1], True)


ALONE = """
import functools, torch, transformers
found = {}
for family, (auto, given, start) in torch.load("inputs.pt").items():
    load = functools.partial(getattr(transformers, auto).from_pretrained, trust_remote_code=True)
    load(family).save_pretrained("again-" + family)
    model = load("again-" + family)
    text = model.generate(**start, num_beams=2, max_new_tokens=4) if start else None
    found[family] = model(**given)[0], text, {x.dtype for x in load(family, dtype="bfloat16").parameters()}
torch.save(found, "found.pt")
"""


def test_without_the_package_each_loads_runs_and_saves_again(tmp_path):
    families = ["gpt_oss", "gemma3", "qwen2_5_vl", "t5", "whisper", "electra", "dinov2", "clip", "wav2vec2"]
    starts = {family: prompt(family) if converted(family).can_generate() else None for family in families}
    for family in families:
        converted(family).save_pretrained(tmp_path / family)
    autos = {family: auto(family).__name__ for family in families} | {"gemma3": "AutoModelForMultimodalLM"}
    assert type(transformers.AutoModelForMultimodalLM.from_pretrained(tmp_path / "gemma3")) is type(converted("gemma3"))
    torch.save({f: (autos[f], inputs(f), starts[f]) for f in families}, tmp_path / "inputs.pt")
    run_without_package(ALONE, tmp_path)
    for family, (output, text, dtypes) in torch.load(tmp_path / "found.pt").items():
        close(output, converted(family)(**inputs(family))[0])
        assert text is None or torch.equal(
            text, converted(family).generate(**starts[family], num_beams=2, max_new_tokens=4)
        )
        assert dtypes == {torch.bfloat16}, family
