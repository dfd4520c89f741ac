"""`splat-hf export`. Tracing is slow, so one decoder and one encoder are traced, and the other tests reuse them."""

import json
import runpy
import subprocess
import sys
from contextlib import redirect_stderr
from itertools import islice, pairwise
from pathlib import Path

import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from filelock import FileLock
from tiny import EOS, PAD, tiny_converted, tiny_host, tiny_tokenizer, tokens
from transformers import AutoModel, AutoModelForSequenceClassification, BitImageProcessor

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.cli import main
from splat_hf.export import onnx as command
from splat_hf.export.onnx_modules import WithState
from splat_hf.export.onnx_ops import TRANSLATIONS

EXAMPLE = Path(__file__).parents[2] / "examples/generate_with_onnx.py"
pytestmark = pytest.mark.usefixtures("quick_tracing")
SMALL = {"vocab_size": PAD, "hidden_size": 16, "num_attention_heads": 2, "initializer_range": 0.3}


def exported(folder, model):
    for part in model, tiny_tokenizer():
        part.save_pretrained(folder / "model")
    with (folder / "stages").open("w") as stages, redirect_stderr(stages):
        main(["export", str(folder / "model"), str(folder / "out")])
    return model, onnxruntime.InferenceSession(folder / "out/model.onnx"), folder


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Two splat layers with unlike heads, of which one has no slots; a sliding layer; and one that keeps softmax."""
    kinds = [f"{kind}_attention" for kind in ("full", "sliding", "full", "full")]
    sliding = {"use_sliding_window": True, "sliding_window": 6, "layer_types": kinds, "num_hidden_layers": 4}
    model = tiny_converted(host=tiny_host("qwen2", initializer_range=0.3, **sliding), softmax_layers=[3])
    assert [model.model.layers[index].self_attn.splat.slots for index in (0, 2)] == [[0, 6], [4, 2]]
    return exported(tmp_path_factory.mktemp("decoder"), model)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    host = tiny_host("bert", AutoModelForSequenceClassification, num_hidden_layers=2)
    model = tiny_converted(host=host, window=12, softmax_layers=[], exact_tokens=30)
    return exported(tmp_path_factory.mktemp("encoder"), model)


def test_a_decoder_gives_torchs_200_greedy_tokens_after_a_prompt_that_overflows_its_slots(decoder):
    model, session, _ = decoder
    prompt = tokens(1, 300)
    wanted = model.generate(prompt, max_new_tokens=200, do_sample=False, eos_token_id=None)[0, 300:].tolist()
    assert list(islice(runpy.run_path(str(EXAMPLE))["greedy"](session, prompt[0].tolist()), 200)) == wanted
    assert len(set(wanted)) > 20


def test_the_example_needs_neither_torch_nor_transformers(decoder):
    model, session, folder = decoder
    blocked = "import sys, runpy; sys.modules.update(torch=None, transformers=None, splat_hf=None); del sys.argv[0]"
    code = f"{blocked}; runpy.run_path(sys.argv[0], run_name='__main__')"
    arguments = [sys.executable, "-X", "utf8", "-c", code, EXAMPLE, folder / "out", "The lighthouse", "12"]
    tokenizer = tiny_tokenizer()
    wanted = model.generate(**tokenizer("The lighthouse", return_tensors="pt"), max_new_tokens=12, do_sample=False)
    assert subprocess.check_output(arguments).decode() == tokenizer.decode(wanted[0], skip_special_tokens=True) + "\n"
    assert json.loads(session.get_modelmeta().custom_metadata_map["eos_token_ids"]) == [EOS]


def test_layers_that_differ_in_their_slots_are_traced_once(decoder):
    stages = (decoder[2] / "stages").read_text().splitlines()
    assert stages.count("Tracing the splat layer") == 1


def test_the_graph_is_valid_holds_each_weight_once_and_names_no_local_file(decoder):
    model, _, folder = decoder
    file = folder / "out/model.onnx"
    onnx.checker.check_model(file)
    assert file.with_suffix(".onnx.data").stat().st_size < 1.3 * sum(x.nbytes for x in model.state_dict().values())
    assert b".py" not in file.read_bytes()


@pytest.mark.parametrize("length", [5, 40, 333])
def test_an_encoder_matches_torch_on_padded_batches(encoder, length):
    model, session, _ = encoder
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2], [1]])).long()
    ids = tokens(3, length).where(mask.bool(), PAD)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": tokens(3, length, seed=1) % 2}
    (got,) = session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(got), model(**inputs).logits, atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["id2label"]) == {"0": "LABEL_0", "1": "LABEL_1"}


def test_sums_of_exponentials_hold_for_huge_and_hidden_scores():
    """Called on arrays, the translations run in onnxruntime."""
    scores = torch.tensor([[3e4, 3e4 - 1, -1e30], [-200.0, -201.0, 0.5], [-1e30, -1e30, -1e30]])
    for operator, arguments in {
        torch.ops.aten.logaddexp.default: (scores, scores.roll(1, 1)),
        torch.ops.aten.logsumexp.default: (scores, [-1], True),
    }.items():
        got = TRANSLATIONS[operator](*(x.numpy() if isinstance(x, torch.Tensor) else x for x in arguments))
        torch.testing.assert_close(torch.from_numpy(got.value), operator(*arguments))


KINDS = {
    "sliding and full": lambda: tiny_converted("gemma2", softmax_layers=[2]),
    "sliding": lambda: tiny_converted("gemma3_text", softmax_layers=[]),
    "learned positions": lambda: tiny_converted("opt", softmax_layers=[]),
    "irregular": lambda: tiny_converted("glm4", softmax_layers=[]),
    "no window": lambda: tiny_converted(window=0, sinks=0),
    "native": lambda: SplatForCausalLM(SplatConfig(**SMALL, layer_types=["linear_attention", "full_attention"])).eval(),
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_state_carries_padded_rows_and_zeros_start_a_row_anew(kind):
    module, ids = WithState(model := KINDS[kind]()), tokens(2, 40)
    mask = (torch.arange(40) >= torch.tensor([[0], [9]])).long()
    state, logits = module.zeros(2), []
    for start, end in pairwise([0, 1, 12, 13, 20, 37, 38, 39, 40]):
        if start == 20:
            for x in state.values():
                x[0] = 0
        outputs = module({"input_ids": ids[:, start:end], "attention_mask": mask[:, start:end]} | state)
        state = {name: outputs[f"next_{name}"] for name in state}
        logits.append(outputs["logits"])
    for row, span in (0, slice(20)), (0, slice(20, None)), (1, slice(9, None)):
        wanted = model(ids[None, row, span]).logits[0]
        torch.testing.assert_close(torch.cat(logits, dim=1)[row, span], wanted, atol=2e-4, rtol=0)
    grew = any(x.shape != state[name].shape for name, x in module.zeros(2).items())
    assert grew == (kind in ("sliding and full", "no window", "native"))


@pytest.fixture
def export_again(monkeypatch, capsys):
    """Runs the command with a graph that was traced already, after `meanwhile(model)`. Returns its error, if any."""

    def run(case, output, meanwhile=lambda model: None):
        def graph(module, say):
            meanwhile(module.model)
            return onnx_ir.load(case[2] / "out/model.onnx")

        monkeypatch.setattr(command, "graph_of", graph)
        try:
            return main(["export", str(case[2] / "model"), str(output)])
        except SystemExit:
            return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
@pytest.mark.parametrize("change", [0.1, torch.nan])
def test_a_graph_whose_far_read_is_wrong_is_refused_and_leaves_nothing(kind, change, request, export_again, tmp_path):
    def spoil(model):
        next(x for name, x in model.named_parameters() if name.endswith("value_map")).data.add_(change * torch.eye(8))

    assert "differs from torch's" in export_again(request.getfixturevalue(kind), tmp_path / "a/b", spoil)
    assert not list(tmp_path.iterdir())


def test_no_file_of_the_users_is_overwritten_even_one_that_appears_meanwhile(encoder, export_again, tmp_path):
    mine = tmp_path / "tokenizer.json"
    assert "not an empty folder" in export_again(encoder, tmp_path, lambda model: mine.write_text("mine"))
    for output in tmp_path, mine:
        assert "not an empty folder" in export_again(encoder, output)
    assert list(tmp_path.iterdir()) == [mine] and mine.read_text() == "mine"


def test_a_running_export_is_left_alone_and_a_killed_ones_files_are_cleared(encoder, export_again, tmp_path):
    (left := tmp_path / command.STAGING / "files/half").parent.mkdir(parents=True)
    left.touch()
    with FileLock(tmp_path / command.STAGING / "lock"):
        assert "Another export" in export_again(encoder, tmp_path) and left.exists()
    assert export_again(encoder, tmp_path) is None
    assert {x.name for x in tmp_path.iterdir()} == {x.name for x in (encoder[2] / "out").iterdir()}


def test_an_interruption_or_a_failed_trace_leaves_nothing(encoder, export_again, tmp_path):
    for error, line in (
        (KeyboardInterrupt(), "interrupted"),
        (RuntimeError("No op.\nPages"), "cannot be exported: No op."),
    ):

        def fail(model, error=error):
            raise error

        assert export_again(encoder, tmp_path / "out", fail).endswith(line)
        assert not list(tmp_path.iterdir())


def test_images_are_traced_at_the_size_that_their_processor_gives(monkeypatch, tmp_path, capsys):
    def report_shape(module, say):
        raise RuntimeError(list(module.example(7)["pixel_values"].shape[1:]))

    monkeypatch.setattr(command, "graph_of", report_shape)
    for part in tiny_converted("dinov2", AutoModel), BitImageProcessor(crop_size={"height": 16, "width": 16}):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "model"), str(tmp_path / "out")])
    assert "[3, 16, 16]" in capsys.readouterr().err


REFUSED = {
    "not a Splat one": lambda: tiny_host().config,
    "t5 model cannot be exported: it is an encoder-decoder": lambda: tiny_converted("t5", AutoModel).config,
    "llava model cannot be exported: it joins several": lambda: tiny_converted("llava", AutoModel).config,
    "wav2vec2 model cannot be exported: it reads audio": lambda: tiny_converted("wav2vec2", AutoModel).config,
    "SplatForMultipleChoice": lambda: SplatConfig(tiny_host("bert").config, architectures=["SplatForMultipleChoice"]),
    'write_rule="delta"': lambda: SplatConfig(**SMALL, write_rule="delta"),
    "deltaformer_attention": lambda: SplatConfig(**SMALL, layer_types=["deltaformer_attention"]),
    "dynamic rotary": lambda: SplatConfig(tiny_host(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).config),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_onnx_form_is_refused_from_its_config(cause, tmp_path, capsys):
    REFUSED[cause]().save_pretrained(tmp_path / "model")
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path / "model"), str(tmp_path / "out")])
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_missing_dependency_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SystemExit):
        main(["export", "model", "out"])
    assert ".[onnx]" in capsys.readouterr().err
