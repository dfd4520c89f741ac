"""`splat-hf bench` at tiny sizes. Nothing here depends on how long anything takes."""

import copy
import json
import os
import runpy
import subprocess
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch
from tiny import tiny_converted, tiny_host, tokens
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from splat_hf import convert
from splat_hf.cli.bench import main
from splat_hf.lab.bench import calls
from splat_hf.lab.bench.layers import layer_rivals
from splat_hf.lab.bench.measure import (
    Entry,
    Meter,
    Rival,
    Workload,
    describe_machine,
    first_run,
    interleave,
    matmul_rate,
)
from splat_hf.lab.bench.models import host_config, model_rivals
from splat_hf.lab.bench.plan import Plan
from splat_hf.lab.bench.plot import plot_speed
from splat_hf.lab.bench.report import growth, markdown_tables
from splat_hf.lab.bench.run import Subject, measure
from splat_hf.modeling.native.causal import divide_by_mass

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
QUICK = ["--device", "cpu", "--rounds", "1", "--matmul-size", "64", "--results", "out/rows.json"]
SMALL_SHAPE = {"vocab_size": 64, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL_SHAPE |= {"num_attention_heads": 3, "max_position_embeddings": 80}


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns the stored rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("splat_hf.lab.bench.measure.TURN_CALLS", 1)
    for shape in ("SMOLLM2_135M", "MINILM_L6"):
        monkeypatch.setattr(f"splat_hf.lab.bench.models.{shape}", SMALL_SHAPE)

    def run(options):
        blocks = "--cases model" not in options and "--cases encoder" not in options
        main([*QUICK, *(["--width", "64"] if blocks else []), *options.split()])
        return stored()

    return run


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are compiled, which run as they were traced."""
    torch.compiler.reset()
    found, compile = [], torch.compile

    def tracing(function, **options):
        return compile(function, backend=backend, dynamic=options["dynamic"])

    def backend(graph, _):
        found.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", tracing)
    return found


@pytest.fixture
def passes(monkeypatch):
    """The kind of model and the shape of the tokens, in each pass of a decoder."""
    found = []

    def note(model, args, kwargs):
        found.append((model.config.model_type, tuple((args[0] if args else kwargs["input_ids"]).shape)))

    def watched(self, model, teacher, start=calls.DecoderCalls.__init__):
        model.register_forward_pre_hook(note, with_kwargs=True)
        start(self, model, teacher)

    monkeypatch.setattr(calls.DecoderCalls, "__init__", watched)
    return found


def stored():
    return json.loads(Path("out/rows.json").read_text())["rows"]


def timed(rival, length, seconds, started="one run"):
    names = {"case": "causal", "subject": "Causal block", "task": "train", "rival": rival, "started": started}
    names |= {"dtype": "float32", "batch": 1}
    sizes = {"length": length, "tokens": length, "flops": 10**9, "matmul_flops_per_second": 4e9, "peak_bytes": 2**21}
    return names | sizes | {"seconds": seconds, "calls": 3, "error": 1e-7}


def test_every_case_is_checked_timed_stored_and_drawn(run_bench, capsys):
    rows = run_bench("--lengths 200 220 --softmax-limit 200 --train-limit 200 --plot images/speed.png")
    assert len({(row["case"], row["task"]) for row in rows}) == 10
    assert {row["rival"] for row in rows} == {"SDPA", "splat"}
    for row in rows:
        if row["length"] == 220 and row["rival"] == "SDPA":
            assert "capped at 200" in row["skipped"] and "seconds" not in row
        elif (row["length"], row["case"]) != (220, "encoder"):  # which may keep a softmax layer
            assert row["error"] < 1e-4 and min(row["seconds"], row["flops"]) > 0
            assert ("peak_bytes" in row) == ("block" in row["subject"])
    prefills = [row for row in rows if row["task"] == "prefill" and "cache_bytes" in row]
    caches = {(row["rival"], row["length"]): row["cache_bytes"] for row in prefills}
    assert caches["SDPA", 200] == 2 * 2 * 200 * 24 * 4
    assert caches["splat", 200] == caches["splat", 220]
    assert Path("images/speed.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "capped at 200 tokens" in printed and f"| {1e9 / caches['SDPA', 200]:,.0f} |" in printed


def test_a_long_prompt_is_read_once_for_its_prefill_and_for_decoding_in_any_batch(run_bench, passes):
    rows = run_bench("--cases model --tasks prefill decode --lengths 300 --decode-batch 1 3 --seconds 0")
    assert [entry for entry in passes if entry[1][1] >= 300] == [("llama", (1, 300)), ("splat", (1, 300))]
    assert passes.count(("splat", (3, 1))) == passes.count(("llama", (3, 1))) == 35
    one, three = (row for row in rows if (row["task"], row["rival"]) == ("decode", "SDPA"))
    assert (one["tokens"], three["tokens"], three["cache_bytes"]) == (32, 96, 3 * one["cache_bytes"])


def test_decoding_is_timed_over_all_its_steps_and_nothing_else(run_bench, passes, monkeypatch):
    monkeypatch.setattr(calls, "clock", lambda device: len(passes))
    assert [row["seconds"] for row in run_bench("--cases model --tasks decode --lengths 8 --seconds 0")] == [32, 32]


def test_peak_memory_takes_a_pass_of_its_own(run_bench, passes):
    rows = run_bench("--cases model --tasks prefill --lengths 300 --batch 2 --peak-memory --seconds 0")
    assert passes.count(("splat", (2, 300))) == 2
    assert all(row["calls"] == 1 and row["peak_bytes"] > row["cache_bytes"] for row in rows)
    weights = 2 * (4 * 24 * 24 + 3 * 24 * 32)
    assert [row["flops"] for row in rows] == pytest.approx([600 * 2 * weights] * 2, rel=0.01)


@pytest.mark.parametrize("options", ["model --tasks decode --decode-batch 2", "encoder --tasks prefill"])
def test_the_teacher_is_compiled_too_and_nothing_compiles_while_it_is_timed(run_bench, graphs, monkeypatch, options):
    def timing(*args):
        before = len(graphs)
        interleave(*args)
        assert len(graphs) == before >= 2

    monkeypatch.setattr("splat_hf.lab.bench.run.interleave", timing)
    rows = run_bench(f"--cases {options} --lengths 70 --compile")
    assert [row["rival"] for row in rows] == ["SDPA", "splat", "SDPA, compiled", "splat, compiled"]
    assert all(row["error"] < 1e-4 and row["calls"] == 1 and row["compile_seconds"] for row in rows[2:])


def test_our_step_compiles_once_for_all_lengths_and_a_rival_at_torchs_limit_gets_no_time(run_bench, graphs):
    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(ValueError, match="failed"):
        run_bench("--cases model --tasks decode --lengths 8 16 24 --compile")
    rows = stored()
    ours, teacher = ([row for row in rows if row["rival"] == f"{name}, compiled"] for name in ("splat", "SDPA"))
    assert [row["graphs"] for row in ours] == [1, 0, 0]
    assert "seconds" in teacher[0] and "recompile" in teacher[2]["failed"].lower()


@pytest.mark.parametrize("task", ["prefill", "decode"])
def test_the_teacher_gets_our_matmuls_and_random_weights_get_uneven_heads(task, monkeypatch):
    monkeypatch.setattr("splat_hf.modeling.matmul.NARROW", True)
    rivals = model_rivals(None, tiny_host().config, CPU, torch.float32, compiled=False)
    teacher, model = (rival.prepare.__self__.model for rival in rivals)
    with torch.no_grad():
        workload, kinds = rivals[0].prepare(task, 8, 1), set()
        teacher.lm_head.register_forward_pre_hook(lambda layer, _: kinds.add(type(layer).__name__))
        workload.forward()
    assert kinds == {"_WideLinear"}
    slots = [count for layer in model.model.layers for count in layer.self_attn.splat.slots]
    assert max(slots) > 20 * min(slots)


def test_a_later_run_replaces_only_its_own_lengths_and_a_report_measures_nothing(run_bench, capsys):
    first = run_bench("--cases causal --tasks prefill --lengths 8 16")
    second = run_bench("--cases causal --tasks prefill --lengths 16 24")
    assert [row["length"] for row in second] == [8, 8, 16, 16, 24, 24]
    assert second[:2] == first[:2] and second[2]["started"] != first[2]["started"]
    capsys.readouterr()
    main(["--device", "cpu", "--report", "--results", "out/rows.json", "--plot", "again.svg"])
    report = capsys.readouterr().out
    assert report.count("| splat |") == 3 and f"torch {torch.__version__.split('+')[0]}" in report
    assert stored() == second and Path("again.svg").is_file()


def test_one_file_holds_several_dtypes_and_batch_sizes_but_one_machine(run_bench):
    for options in ("", "--dtype bfloat16", "--batch 2", ""):
        rows = run_bench(f"--cases causal --tasks decode --lengths 8 {options}")
    assert [(row["dtype"], row["batch"]) for row in rows[::2]] == [("bfloat16", 1), ("float32", 1), ("float32", 2)]
    assert markdown_tables(rows).count("###") == 3
    Path("out/rows.json").write_text(Path("out/rows.json").read_text().replace('"threads": 1', '"threads": 5'))
    with pytest.raises(ValueError, match="measured with threads 5"):
        run_bench("--cases causal")
    assert stored() == rows


def test_results_that_release_0_2_0_saved_are_added_to(run_bench):
    row = {name: value for name, value in timed("splat", 8, 1.0).items() if name not in ("dtype", "batch")}
    old = {"machine": describe_machine(CPU) | {"dtype": "bfloat16"}, "rows": [row | {"subject": "Block, batch 4"}]}
    Path("out").mkdir()
    Path("out/rows.json").write_text(json.dumps(old))
    kept, *new = run_bench("--cases causal --tasks prefill --lengths 8")
    assert kept == row | {"subject": "Block", "dtype": "bfloat16", "batch": 4} and len(new) == 2


@pytest.mark.parametrize(
    ("task", "fault"), [("prefill", lambda x: 1.01 * x), ("train", lambda x: 2 * x - x.detach()), ("decode", abs)]
)
def test_a_block_with_a_wrong_output_or_gradient_is_never_timed(run_bench, monkeypatch, task, fault):
    monkeypatch.setattr("splat_hf.modeling.native.causal.divide_by_mass", lambda *args: fault(divide_by_mass(*args)))
    with pytest.raises(ValueError, match="splat: wrong result"):
        run_bench(f"--cases causal --tasks {task} --lengths 20")
    assert [row["rival"] for row in stored() if "seconds" in row] == ["SDPA"]


def test_a_model_that_differs_from_its_teacher_is_never_timed(run_bench, monkeypatch):
    def spoiled(teacher):
        model = convert(copy.deepcopy(teacher))
        model.model.norm.weight.data *= 1.01
        return model

    monkeypatch.setattr("splat_hf.lab.bench.models.convert", spoiled)
    with pytest.raises(ValueError, match="wrong result"):
        run_bench("--cases model --tasks prefill --lengths 8")
    assert [row["rival"] for row in stored() if "seconds" in row] == ["SDPA"]


def test_a_step_that_goes_wrong_only_after_a_long_prompt_is_not_reported(run_bench, monkeypatch):
    watch = calls.Stopwatch.__call__

    def spoil(self, input_ids, scores):
        return watch(self, input_ids, scores * (1.01 if input_ids.shape[1] > 300 else 1))

    monkeypatch.setattr(calls.Stopwatch, "__call__", spoil)
    with pytest.raises(ValueError, match="wrong result"):
        run_bench("--cases model --tasks decode --lengths 8 300 --seconds 0")
    assert {row["length"] for row in stored() if "seconds" in row} == {8}


@pytest.mark.parametrize("build", [tiny_host, tiny_converted])
@pytest.mark.parametrize(("family", "auto"), [("gpt2", AutoModelForCausalLM), ("roberta", AutoModelForMaskedLM)])
def test_a_checkpoint_is_measured_as_what_it_is_beside_its_teacher(run_bench, tmp_path, build, family, auto):
    build(family, auto).save_pretrained(tmp_path / "mine")
    rows = run_bench(f"--cases model encoder --lengths 12 --seconds 0 --dtype bfloat16 --model {tmp_path / 'mine'}")
    case, tasks = ("model", 3) if family == "gpt2" else ("encoder", 2)
    assert [(row["case"], row["rival"]) for row in rows] == [(case, "SDPA"), (case, "splat")] * tasks
    assert rows[0]["subject"].endswith("mine" if build is tiny_converted else "mine, random splat weights")
    assert str(tmp_path) not in json.dumps(rows)


def test_a_converted_checkpoint_is_timed_with_its_own_weights_and_layers(tmp_path):
    saved = tiny_converted(softmax_layers=[1])
    saved.save_pretrained(tmp_path)
    teacher, ours = model_rivals(str(tmp_path), host_config(str(tmp_path)), CPU, torch.float32, compiled=False)
    torch.testing.assert_close(ours.prepare.__self__.model.state_dict(), saved.state_dict())
    torch.testing.assert_close(teacher.prepare.__self__.model(tokens(1, 30)).logits, tiny_host()(tokens(1, 30)).logits)


def test_lengths_fit_a_table_of_positions_and_images_are_refused(tmp_path):
    for family in ("gpt2", "bert", "vit"):
        tiny_host(family, AutoModel).config.save_pretrained(tmp_path / family)
    assert Plan(model=str(tmp_path / "bert")).lengths_of("encoder", "prefill") == [32, 512, 1024]
    assert Plan(model=str(tmp_path / "gpt2")).lengths_of("model", "decode") == [512, 988]
    with pytest.raises(ValueError, match="Use --lengths of at most 988"):
        Plan(model=str(tmp_path / "gpt2"), lengths=[1000])
    with pytest.raises(ValueError, match="no softmax text model"):
        Plan(model=str(tmp_path / "vit"))


def test_the_command_runs_without_the_training_tools(tmp_path):
    tiny_host().save_pretrained(tmp_path)
    options = [*QUICK, "--cases", "model", "--model", str(tmp_path), "--lengths", "8", "--seconds", "0"]
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['datasets', 'evaluate', 'peft', 'matplotlib', 'accelerate']))\n"
    )
    code += f"sys.path.insert(0, {str(ROOT)!r}); from splat_hf.cli import main; main(['bench', *{options}])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| splat |") == 3, done.stderr


def test_without_results_the_published_ones_are_read_but_nothing_is_written(run_bench, capsys):
    run_bench("--cases causal --tasks prefill --lengths 8 --dtype bfloat16")
    Path("benchmarks/results").mkdir(parents=True)
    before = Path("out/rows.json").rename("benchmarks/results/cpu.json").read_bytes()
    main([*QUICK[:-2], "--cases", "causal", "--width", "64", "--lengths", "16"])
    assert [path.read_bytes() for path in Path().rglob("*") if path.is_file()] == [before]
    assert "| 16 | splat |" in capsys.readouterr().out
    main(["--device", "cpu", "--report"])
    assert "| 8 | splat |" in capsys.readouterr().out


def test_the_gpu_script_sets_each_target_beside_its_measure(run_bench, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    script = runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"))
    script["TARGETS"][:] = [("prefill", 16, 1, 0), ("decode", 16, 2, 10**6)]
    assert script["measure_targets"]([*QUICK[:-2], "--seconds", "0"], Path("out/rows.json")) == 0
    verdicts = capsys.readouterr().out.partition("### Targets")[2].strip().splitlines()
    assert [line.split()[-1] for line in verdicts] == ["met", "missed", "missed"]
    assert "decode at 16, batch 2, splat, compiled" in verdicts[2]
    assert {row["dtype"] for row in stored()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lengths 0", "at least 2"),
        ("--lengths 10000000", "at most 4,194,304"),
        ("--matmul-size 1000000", "from 1 to 32,768"),
        ("--width 50", "multiple of 64"),
        ("--batch 0", "--batch is 0"),
        ("--decode-batch 1 0", "--decode-batch must be from 1"),
        ("--decode-batch 4096", "at most 4,194,304"),
        ("--cases encoder --decode-batch 2", "no effect"),
        ("--cases model --tasks prefill --compile", "no effect"),
        ("--cases causal --peak-memory", "no effect"),
        ("--device tpu", "--device is tpu"),
        ("--cases bidirectional --tasks decode", "Nothing to measure"),
        ("--cases causal --model x", "no effect"),
        ("--model ./missing", "No such model folder"),
        ("--plot speed.txt", "must end in"),
        ("--report", "no effect with --report"),
        ("--results notes.json", "does not hold the results"),
    ],
)
def test_bad_options_name_their_cause(run_bench, options, cause):
    Path("notes.json").write_text('{"mine": 1}')
    with pytest.raises((ValueError, OSError), match=cause):
        run_bench(options)


def test_a_report_of_no_results_says_how_to_name_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"no stored results.*--results"):
        main(["--report"])


def test_the_fla_rival_computes_the_causal_block_given_linear_attention(monkeypatch):
    def chunk_linear_attn(q, k, v, scale, normalize):
        assert not normalize
        return torch.einsum("bhts,bshv->bthv", scale * torch.einsum("bthf,bshf->bhts", q, k).tril(), v), None

    stand_in = types.SimpleNamespace(chunk_linear_attn=chunk_linear_attn, __spec__=ModuleSpec("fla", None))
    for name in ("fla", "fla.ops", "fla.ops.linear_attn"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    plan = Plan(device="cpu", lengths=[20], rounds=1)
    subject = Subject("causal", "block", layer_rivals(True, 64, CPU, torch.float32, accelerated=True))
    rows = {row["rival"]: row for row in measure(plan, subject, "train", 2, 1.0)}
    assert rows["fla-core"]["error"] < 1e-4 and rows["fla-core"]["flops"] == rows["splat"]["flops"]
    assert "fla-core" not in {row["rival"] for row in measure(plan, subject, "decode", 2, 1.0)}


def test_rivals_take_turns_each_with_its_own_switch(monkeypatch):
    monkeypatch.setattr("splat_hf.lab.bench.measure.TURN_CALLS", 1)
    monkeypatch.delenv("SPLAT_HF_TRITON", raising=False)
    calls = []

    def entry(name, triton=False):
        workload = Workload(lambda: calls.append(name + os.environ["SPLAT_HF_TRITON"]), check=None)
        return Entry(Rival(name, None, triton=triton), workload, [])

    interleave([[entry("a"), entry("b", triton=True)], [entry("c")]], rounds=2, seconds=float("inf"), device=CPU)
    assert calls == ["a0", "b1", "c0", "b1", "a0", "c0"]
    assert "SPLAT_HF_TRITON" not in os.environ


def test_the_meter_counts_new_tensors_until_they_are_freed():
    x = torch.ones(1000)
    with Meter() as meter:
        x.view(10, 100).add_(1)
        kept = (x + 1) + 1
    assert (meter.peak_bytes, meter.live_bytes) == (8000, kept.nbytes)


def test_the_floor_counts_half_of_causal_attention_and_three_times_forward():
    x, weight = torch.randn(1, 2, 8, 16), torch.randn(16, 16, requires_grad=True)
    workload = Workload(
        lambda: scaled_dot_product_attention(x @ weight, x, x, is_causal=True),
        lambda _: 0,
        lambda y: y.sum().backward(),
    )
    projection, attention = 2 * 16 * 16 * 16, 2 * 2 * (2 * 8 * 8 * 16)
    assert first_run(Entry(Rival("", None), workload, []), CPU)["flops"] == 3 * (projection + attention // 2)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_floor_takes_the_fastest_route_to_an_exact_product(monkeypatch):
    products = []

    def call(workload, device):
        with torch.profiler.profile() as profile:
            products.append(workload.forward())
        return None, 1.0 if any("mkldnn" in event.name for event in profile.events()) else 3.0

    monkeypatch.setattr("splat_hf.lab.bench.measure._call", call)
    assert matmul_rate(CPU, torch.float32, 32) == 2 * 32**3
    torch.testing.assert_close(products[-1], products[-2])


def test_tables_give_ratios_within_one_run_only():
    rows = [timed("SDPA", 2048, 0.25), timed("splat", 2048, 0.5), timed("splat", 32768, 8.8)]
    text = markdown_tables(rows)
    assert "| 2,048 | splat | 4,096 | 0.50× | 50% | 2 |" in text
    assert "a token at 32,768 costs 1.10× one at 2,048" in text
    assert growth([*rows[:2], timed("splat", 32768, 8.8, started="another run")]) == {}


def test_the_plot_shows_the_lengths_at_which_splat_loses(tmp_path):
    rows = [timed("SDPA", 256, 1.0), timed("splat", 256, 2.0), timed("SDPA", 8192, 9.0), timed("splat", 8192, 3.0)]
    machine = describe_machine(CPU)
    loss, win = plot_speed({"machine": machine, "rows": rows}, tmp_path / "speed.png").axes[0].texts
    assert (loss.get_text(), win.get_text()) == ("0.50×", "3.00×")
    assert loss.get_color() != win.get_color()


def test_the_plot_gives_tokens_a_second_and_conversations_a_gigabyte(tmp_path):
    row = timed("splat", 512, 2.0) | {"case": "model", "task": "decode", "batch": 8, "cache_bytes": 10**8}
    figure = plot_speed({"machine": describe_machine(CPU), "rows": [row]}, tmp_path / "speed.svg")
    drawn = {axes.get_ylabel(): list(axes.lines[0].get_ydata()) for axes in figure.axes}
    assert drawn == {"tokens a second": [256], "conversations a gigabyte": [80]}
