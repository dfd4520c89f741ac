"""Converting, with data, the hosts that are no plain decoder or text encoder; and refusing those that do not fit."""

import json

import huggingface_hub.constants
import numpy
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from tiny import EOS, FAMILIES, IMAGE, tiny_host, tiny_tokenizer, tokens
from transformers import AutoConfig

from splat_hf import convert
from splat_hf.cli import main
from splat_hf.conversion.answers import answered
from splat_hf.conversion.calibration import open_calibration
from splat_hf.conversion.inputs import Calibration
from splat_hf.conversion.origin import Origin
from splat_hf.conversion.recipe import Recipe
from splat_hf.conversion.report import Report
from splat_hf.conversion.source import save_companions
from splat_hf.conversion.survey import check_host
from splat_hf.conversion.teacher import outputs
from splat_hf.data.media import Media
from splat_hf.modeling.cache import carried_cache

SIZES = {"window": 4, "num_anchors": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    (root / "text.txt").write_text("".join(bytes(row).decode() + "\n" for row in (tokens(300, 19) % 16 + 97).tolist()))
    for kind in ("images", "audio"):
        (root / kind).mkdir()
    for index in range(12):
        Image.fromarray(tokens(24, 24, 3, seed=index).byte().numpy()).save(root / "images" / f"{index}.png")
        samples = numpy.random.default_rng(index).uniform(-0.5, 0.5, 2000 + 100 * index)
        soundfile.write(root / "audio" / f"{index}.wav", samples, 16_000)
    return root


def preprocessor(family):
    if family == "whisper":
        return transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    if family == "wav2vec2":
        return transformers.Wav2Vec2FeatureExtractor()
    return transformers.ViTImageProcessor(size={"height": 24, "width": 24}) if family == "clip" else tiny_tokenizer()


def converted(data, folder, family, head, source, *options):
    """The command's model and its report's rows."""
    auto = getattr(transformers, f"AutoModel{head}")
    tiny_host(family, auto).save_pretrained(folder / "source")
    preprocessor(family).save_pretrained(folder / "source")
    (folder / "source" / "processor_config.json").write_text('{"marker": 1}')
    sizes = ["--window", "4", "--num-anchors", "8", "--tokens", "1536", *options]
    main(["convert", str(folder / "source"), str(folder / "out"), "--data", str(data / source), *sizes])
    return auto.from_pretrained(folder / "out"), json.loads((folder / "out" / "conversion.json").read_text())["rows"]


@pytest.mark.parametrize(
    ("family", "head", "source"),
    [
        ("t5", "ForSeq2SeqLM", "text.txt"),
        ("whisper", "ForSpeechSeq2Seq", "audio"),
        ("wav2vec2", "ForCTC", "audio"),
        ("clip", "", "images"),
    ],
)
def test_an_encoder_of_any_input_ends_closer_to_its_teacher_than_a_plain_window(data, tmp_path, family, head, source):
    options = ["--length", "48"] * (source == "text.txt") + ["--slots", "4"] * ("Seq" in head)
    model, rows = converted(data, tmp_path, family, head, source, *options)
    ours, window = (next(iter(rows[name]["token_cosine"].values())) for name in ("converted", "plain window"))
    assert window < ours < 1
    assert ("answer_perplexity" in rows["converted"]) == ("Seq" in head)
    maps = [weight for name, weight in model.named_parameters() if name.endswith("value_map")]
    assert len(maps) == len(model.config.splat_layers) and all(weight.any() for weight in maps)
    weights, host = model.state_dict(), tiny_host(family, getattr(transformers, f"AutoModel{head}"))
    assert all(torch.equal(weights[name], weight) for name, weight in host.state_dict().items())
    assert (tmp_path / "out" / ("tokenizer.json" if family == "t5" else "preprocessor_config.json")).exists()


@pytest.mark.parametrize(
    ("family", "auto"), [("vit", "ImageProcessor"), ("wav2vec2", "FeatureExtractor"), ("clip", "Processor")]
)
def test_a_processor_whose_file_names_no_class_is_still_its_teachers(family, auto, tmp_path):
    host, source, out = tiny_host(family, transformers.AutoModel), tmp_path / "source", tmp_path / "out"
    for part in host.config, *[tiny_tokenizer()] * (family == "clip"):
        part.save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"do_normalize": false}')
    convert(host).config.save_pretrained(out)
    save_companions(str(source), None, Origin(source).config, out, None)
    got, want = (getattr(transformers, f"Auto{auto}").from_pretrained(folder) for folder in (out, source))
    assert type(got) is type(want) and not getattr(got, "image_processor", got).do_normalize


def test_the_weights_and_the_tokenizer_come_from_the_revision(data, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (repository := tmp_path / "models--you--teacher").joinpath("refs").mkdir(parents=True)
    for depth, branch in enumerate(["main", "older"], 1):
        (repository / "refs" / branch).write_text(commit := str(depth) * 40)
        host, tokenizer = tiny_host(num_hidden_layers=depth), tiny_tokenizer()
        tokenizer.model_max_length = 1000 * depth
        for part in host, tokenizer:
            part.save_pretrained(repository / "snapshots" / commit)
    options = [
        "--revision=older",
        f"--data={data / 'text.txt'}",
        "--window=4",
        "--slots=0",
        "--length=16",
        "--tokens=16",
    ]
    main(["convert", "you/teacher", str(tmp_path / "out"), *options])
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert all(torch.equal(weights[name], weight) for name, weight in host.state_dict().items())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 2000
    with pytest.raises(OSError, match="at the revision 'oldest'"):
        convert("you/teacher", revision="oldest")


@pytest.mark.parametrize(("family", "head"), [("dinov3_vit", ""), ("florence2", "ForImageTextToText")])
def test_calibration_finds_an_encoder_that_is_not_the_hosts_base_model(family, head):
    host = tiny_host(family, getattr(transformers, f"AutoModel{head}"))
    batch = {"input_ids": tokens(2, 9)} if head else {"pixel_values": torch.randn(2, 3, 24, 24)}
    want = (host.get_encoder() if head else host)(**batch, output_hidden_states=True).hidden_states[1:]
    torch.testing.assert_close(outputs(convert(host), batch), torch.stack(want))


def test_a_host_that_calls_its_head_the_decoder_has_its_cache_measured_and_restored(tmp_path):
    model, report = convert(tiny_host("modernbert-decoder", cls_token_id=EOS, sep_token_id=EOS)), Report()
    report.before_distillation(model, Calibration(None, [{"input_ids": tokens(1, 16)}], tiny_tokenizer(), 16))
    assert report.rows["teacher"]["cache_bytes"] > 0
    model.save_cache(*carried_cache(model(tokens(1, 16), use_cache=True)).values(), tmp_path / "cache")
    assert model.load_cache(tmp_path / "cache").get_seq_length() == 16


def test_a_decoder_that_reads_more_of_its_encoder_than_the_states_is_given_answers():
    host, batch = tiny_host("moonshine", transformers.AutoModelForSpeechSeq2Seq), {"input_values": torch.randn(2, 4000)}
    assert answered(convert(host), batch, 5, seed=0)["decoder_input_ids"].shape == (2, 5)


def test_a_wrapper_is_calibrated_on_text_and_keeps_its_towers_and_processor(data, tmp_path):
    model, rows = converted(data, tmp_path, "gemma3", "ForImageTextToText", "text.txt", "--length=48", "--slots=4")
    weights, host = model.state_dict(), tiny_host("gemma3", transformers.AutoModelForImageTextToText)
    assert all(torch.equal(weights[name], weight) for name, weight in host.state_dict().items())
    assert rows["converted"]["cache_bytes"] < rows["teacher"]["cache_bytes"]
    assert json.loads((tmp_path / "out" / "processor_config.json").read_text()) == {"marker": 1}
    assert "AutoModelForImageTextToText" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("family", "auto"),
    [("gpt_oss", "CausalLM"), ("glm4", "CausalLM"), ("qwen2_5_vl", "ImageTextToText"), ("bart", "Seq2SeqLM")],
)
def test_calibration_brings_an_irregular_decoder_closer_to_its_teacher(data, family, auto):
    host, tokenizer = tiny_host(family, getattr(transformers, f"AutoModelFor{auto}")), tiny_tokenizer()
    training = {"data": data / "text.txt", "tokenizer": tokenizer, "tokens": 1536, "length": 64}
    models = convert(host, **SIZES, slots=4, **training), convert(host, **SIZES, slots=4)
    ids = tokenizer((data / "text.txt").read_text()[:64], return_tensors="pt").input_ids % IMAGE
    with torch.no_grad():
        trained, untrained = ((model(ids).logits - host(ids).logits).norm() for model in models)
    assert trained < 0.95 * untrained


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("deepseek_v3", "latent attention"),
        ("mamba", "attention interface"),
        ("deberta-v2", "attention interface"),
        ("resnet", "attention interface"),
    ],
)
def test_a_host_that_does_not_fit_is_refused_from_its_config_with_what_would_work(family, reason, tmp_path):
    AutoConfig.for_model(family, num_hidden_layers=4).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"^{family} cannot be converted: .*{reason}.* would work"):
        convert(tmp_path)


SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 1, "activation_sparsity_pattern": [0.0] * 4}
SHARING |= {"layer_types": ["full_attention"] * 4, "vocab_size_per_layer_input": 512}
MAMBA = {"num_hidden_layers": 1, "mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("vit_mae", {"num_hidden_layers": 1}, "at random"),
        ("gemma3n_text", FAMILIES["llama"] | SHARING, "keys and values of another"),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, "number of heads"),
        ("falcon_h1", FAMILIES["llama"] | MAMBA, "recurrent state"),
        ("t5", {"num_layers": 1, "architectures": ["T5EncoderModel"]}, "without its decoder"),
    ],
)
def test_a_refusal_gives_the_true_reason(family, fields, reason, tmp_path):
    AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot be converted: .*{reason}"):
        convert(tmp_path)


def test_an_encoder_decoder_whose_layers_split_their_cache_is_accepted():
    stack = FAMILIES["gemma3_text"]
    host = tiny_host("t5gemma", transformers.AutoModelForSeq2SeqLM, encoder=stack, decoder=stack)
    assert convert(host).config.splat_layers == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("family", "fields", "window", "anchors", "softmax_layers"),
    [("whisper", {}, 256, 64, [5, 7]), ("t5", {}, 128, 16, [9]), ("wav2vec2", {"num_hidden_layers": 4}, 64, 16, [2])],
)
def test_the_defaults_suit_the_host_and_give_way_to_options(family, fields, window, anchors, softmax_layers):
    check_host(config := AutoConfig.for_model(family, **fields))
    names = "window", "num_anchors", "softmax_layers"
    usual, given = (x.attached_options(config, False) for x in (Recipe(), Recipe(8, softmax_layers=0, num_anchors=2)))
    assert [usual[name] for name in names] == [window, anchors, softmax_layers]
    assert [given[name] for name in names] == [8, 2, []]


def test_a_few_long_clips_among_short_ones_are_enough(tmp_path):
    for index in range(24):
        soundfile.write(tmp_path / f"{index}.wav", numpy.random.default_rng(index).uniform(-1, 1, 1700), 16_000)
    for path, _ in (long := Media([tmp_path], "audio").parts[0][1][-2:]):
        soundfile.write(path, numpy.random.default_rng(0).uniform(-1, 1, 6000), 16_000)
    host, options = tiny_host("wav2vec2", transformers.AutoModel), {"tokens": 4096, "softmax_layers": [0, 1]}
    model = convert(host, data=tmp_path, tokenizer=preprocessor("wav2vec2"), **options)
    assert all(weight.any() for name, weight in model.named_parameters() if name.endswith("value_map"))
    long[0][0].unlink()
    with pytest.raises(ValueError, match="Give longer clips"):
        convert(host, data=tmp_path, tokenizer=preprocessor("wav2vec2"), **options)


def test_whisper_is_calibrated_on_filled_inputs_as_well_as_padded_ones(data):
    check_host(config := AutoConfig.for_model("whisper", **FAMILIES["whisper"]))
    extractor = preprocessor("whisper")
    extractor.n_samples = 4000  # more than any one clip, and no more than two
    calibration = open_calibration([str(data / "audio")], extractor, config, Recipe())
    calibration.length = 50
    ends = next(calibration.batches(8 * 50, 0))["input_features"][:, :, -3:]
    assert (ends.flatten(1).std(dim=1) > 0).sum() == len(ends) // 2 == 4
