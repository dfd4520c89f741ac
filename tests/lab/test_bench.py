"""`splat-hf bench` at tiny sizes. Nothing here depends on how long anything takes."""

import copy
import json
import os
import runpy
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch
from tiny import tiny_converted, tiny_host
from torch.nn.functional import scaled_dot_product_attention

from splat_hf import convert
from splat_hf.cli.bench import main
from splat_hf.lab.bench.layers import layer_rivals
from splat_hf.lab.bench.measure import Entry, Meter, Rival, Workload, describe_machine, first_run, interleave
from splat_hf.lab.bench.models import _run
from splat_hf.lab.bench.plan import Plan
from splat_hf.lab.bench.plot import plot_speed
from splat_hf.lab.bench.report import growth, markdown_tables
from splat_hf.lab.bench.run import Subject, measure
from splat_hf.modeling.native.causal import divide_by_mass

CPU = torch.device("cpu")
QUICK = ["--device", "cpu", "--rounds", "1", "--matmul-size", "64", "--results", "out/rows.json"]
SMALL_SHAPE = {"vocab_size": 64, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 4}


@pytest.fixture
def run_bench(tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns the stored rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("splat_hf.lab.bench.measure.TURN_CALLS", 2)
    monkeypatch.setattr("splat_hf.lab.bench.models.SMOLLM2_135M", SMALL_SHAPE | {"num_attention_heads": 3})

    def run(options):
        main([*QUICK, *([] if "--cases model" in options else ["--width", "64"]), *options.split()])
        return stored()

    return run


def stored():
    return json.loads(Path("out/rows.json").read_text())["rows"]


def timed(rival, length, seconds, started="one run"):
    names = {"case": "causal", "subject": "Causal block", "task": "train", "rival": rival, "started": started}
    sizes = {"length": length, "tokens": length, "flops": 10**9, "matmul_flops_per_second": 4e9, "peak_bytes": 2**21}
    return names | sizes | {"seconds": seconds, "calls": 3, "error": 1e-7}


def test_every_case_is_checked_timed_stored_and_drawn(run_bench, capsys):
    rows = run_bench("--lengths 70 90 --softmax-limit 70 --train-limit 70 --plot images/speed.png")
    assert len({(row["case"], row["task"]) for row in rows}) == 8
    rivals = {"SDPA", "splat"}
    assert {row["rival"] for row in rows if row["case"] == "model"} == rivals
    for row in rows:
        if row["length"] == 90 and row["rival"] != "splat":
            assert "capped at 70" in row["skipped"] and "seconds" not in row
        else:
            assert row["error"] < 1e-4 and min(row["seconds"], row["flops"], row["peak_bytes"]) > 0
    caches = {(row["rival"], row["length"]): row["cache_bytes"] for row in rows if "cache_bytes" in row}
    assert caches["SDPA", 70] == 4 * 2 * 70 * 24 * 4
    assert caches["splat", 70] == caches["splat", 90]
    assert Path("images/speed.png").read_bytes().startswith(b"\x89PNG")
    assert "capped at 70 tokens" in capsys.readouterr().out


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


def test_results_from_another_setup_are_not_mixed_in(run_bench):
    before = run_bench("--cases causal --tasks decode --lengths 8")
    with pytest.raises(ValueError, match="measured with dtype float32"):
        run_bench("--cases causal --dtype bfloat16")
    assert stored() == before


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


@pytest.mark.parametrize("build", [tiny_host, tiny_converted])
def test_a_checkpoint_is_measured_beside_its_teacher(run_bench, tmp_path, build):
    build().save_pretrained(tmp_path / "mine")
    rows = run_bench(f"--cases model --tasks decode --lengths 12 --model {tmp_path / 'mine'}")
    assert [row["rival"] for row in rows if "seconds" in row][:2] == ["SDPA", "splat"]
    assert "mine" in rows[0]["subject"] and str(tmp_path) not in json.dumps(rows)


def test_a_converted_checkpoint_is_timed_with_its_own_weights_and_layers(run_bench, tmp_path, monkeypatch):
    saved, ran = tiny_converted(softmax_layers=[1]), []
    saved.save_pretrained(tmp_path / "mine")
    monkeypatch.setattr("splat_hf.lab.bench.models._run", lambda model, *rest: ran.append(model) or _run(model, *rest))
    run_bench(f"--cases model --tasks prefill --lengths 12 --model {tmp_path / 'mine'}")
    (timed_model,) = {model for model in ran if model.config.model_type == "splat"}
    torch.testing.assert_close(timed_model.state_dict(), saved.state_dict())


def test_without_results_the_published_ones_are_read_but_nothing_is_written(run_bench, capsys):
    run_bench("--cases causal --tasks prefill --lengths 8 --dtype bfloat16")
    Path("benchmarks/results").mkdir(parents=True)
    before = Path("out/rows.json").rename("benchmarks/results/cpu.json").read_bytes()
    main([*QUICK[:-2], "--cases", "causal", "--width", "64", "--lengths", "16"])
    assert [path.read_bytes() for path in Path().rglob("*") if path.is_file()] == [before]
    assert "| 16 | splat |" in capsys.readouterr().out
    main(["--device", "cpu", "--report"])
    assert "| 8 | splat |" in capsys.readouterr().out


def test_the_prefill_script_reports_time_and_cache_size(run_bench, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["prefill.py", *QUICK, "--lengths", "16"])
    runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "prefill.py"), run_name="__main__")
    assert {(row["case"], row["task"]) for row in stored()} == {("model", "prefill")}
    assert "cache MiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lengths 0", "at least 2"),
        ("--lengths 10000000", "at most 4,194,304"),
        ("--matmul-size 1000000", "from 1 to 32,768"),
        ("--width 50", "multiple of 64"),
        ("--batch 0", "--batch is 0"),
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
    subject = Subject("causal", "block", layer_rivals(True, 64, 2, CPU, torch.float32, accelerated=True))
    rows = {row["rival"]: row for row in measure(plan, subject, "train", 1.0)}
    assert rows["fla-core"]["error"] < 1e-4 and rows["fla-core"]["flops"] == rows["splat"]["flops"]
    assert "fla-core" not in {row["rival"] for row in measure(plan, subject, "decode", 1.0)}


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
    assert first_run(Rival("", None), workload, CPU)["flops"] == 3 * (projection + attention // 2)


def test_tables_give_ratios_within_one_run_only():
    rows = [timed("SDPA", 2048, 0.25), timed("splat", 2048, 0.5), timed("splat", 32768, 8.8)]
    text = markdown_tables(rows)
    assert "| 2,048 | splat | 244 | 0.50× | 50% | 2 |" in text
    assert "a token at 32,768 costs 1.10× one at 2,048" in text
    assert growth([*rows[:2], timed("splat", 32768, 8.8, started="another run")]) == {}


def test_the_plot_shows_the_lengths_at_which_splat_loses(tmp_path):
    rows = [timed("SDPA", 256, 1.0), timed("splat", 256, 2.0), timed("SDPA", 8192, 9.0), timed("splat", 8192, 3.0)]
    machine = describe_machine(CPU, torch.float32)
    loss, win = plot_speed({"machine": machine, "rows": rows}, tmp_path / "speed.png").axes[0].texts
    assert (loss.get_text(), win.get_text()) == ("0.50×", "3.00×")
    assert loss.get_color() != win.get_color()
