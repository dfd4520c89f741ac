"""The probes' instruments against cases with known answers, the verdict's rule, and the command."""

import json
import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from splat_hf import SplatAttention
from splat_hf.cli import main
from splat_hf.lab.probes.memory import _read, _windows
from splat_hf.lab.probes.result import Figure, Finding
from splat_hf.lab.probes.run import run_probe
from splat_hf.lab.probes.tools import codes_of, directions, entropy, read_back
from splat_hf.ops.position import rotary_frequencies, rotate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("ours", "report", "holds", "verdict"),
    [
        (0.24, 0.2, True, "reproduced"),
        (0.26, 0.2, True, "reproduced in order only"),
        (0.9, 0.96, True, "reproduced in order only"),
        (910, 800, True, "reproduced"),
        (930, 800, True, "reproduced in order only"),
        (math.nan, 0.2, True, "reproduced in order only"),
        (0.9, None, True, "reproduced"),
        (0.2, 0.2, False, "not reproduced"),
    ],
)
def test_the_verdict_needs_every_claim_and_then_every_figure(ours, report, holds, verdict):
    figures = [Figure("agrees", 1.0, 1.0), Figure("tested", ours, report)]
    assert Finding("", "", figures, {"holds": True, "tested": holds}).verdict == verdict


def test_codes_follow_the_reports_formula():
    x, anchors = 3 * torch.randn(9, 5), 2 * torch.randn(4, 3, 5)
    u = torch.einsum("nd,mkd->nkm", normalize(x, dim=-1), normalize(anchors, dim=-1)) / 0.1
    assert_close(codes_of(x, anchors), u.sinh() / u.cosh().sum(dim=1, keepdim=True))


def test_entropy_counts_symbols_and_rows():
    assert entropy(torch.tensor([7, 7, 1, 2])) == 1.5
    assert entropy(torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])) == 2


@pytest.mark.parametrize("samples", [50, 2000])
def test_read_back_scores_only_samples_that_it_was_not_fitted_to(samples, monkeypatch):
    x, anchors = directions(samples, 8), directions(32, 4, 8)
    assert read_back(x, anchors) > 0.9
    monkeypatch.setattr("splat_hf.lab.probes.tools.codes_of", lambda x, anchors: torch.randn(len(x), 4, 32))
    assert abs(read_back(x, anchors)) < 0.3  # on its own 40 samples, a fit to 128 features of noise would score 1


@pytest.mark.parametrize("rotary", [False, True])
def test_the_probes_memory_reads_as_the_bidirectional_block_does(rotary):
    layer, x = SplatAttention(8, num_codebooks=5, num_anchors=4, rotary=rotary, bias=False), torch.randn(23, 8)
    here = torch.arange(23)
    if rotary:
        code = codes_of(rotate(x, here[:, None] * rotary_frequencies(8, 10000.0, x.device, x.dtype)), layer.anchors)
    else:
        code = codes_of(x, layer.anchors) * _windows(here, 23, 5, 1.5)
    reads = _read(code, layer.o_proj(layer.v_proj(x)), code)
    assert_close(normalize(reads, dim=-1), normalize(layer(x[None])[0], dim=-1), atol=1e-4, rtol=1e-4)


def test_a_probe_depends_on_its_seed_alone_and_leaves_the_callers_generator():
    before = torch.get_rng_state()
    first = run_probe("B4", 1, 500)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(5)
    assert run_probe("B4", 1, 500) == first != run_probe("B4", 2, 500)


def test_the_command_runs_all_nine_and_finds_what_theory_predicts(capsys):
    main(["probe", "--samples", "2000", "--json"])
    results = json.loads(capsys.readouterr().out)
    assert list(results) == [f"B{number}" for number in range(1, 10)]
    ours = {(probe, row["name"]): row["ours"] for probe, result in results.items() for row in result["figures"]}
    assert all(map(math.isfinite, ours.values()))
    assert ours["B1", "bits a half-axis, K = 128"] == pytest.approx(math.log2(2000) / 256, rel=1e-3)
    assert ours["B2", "overlap, copies"] == pytest.approx(1, abs=1e-4)
    assert ours["B2", "read-back, 16 copies of one (report: near zero)"] == pytest.approx(math.sqrt(4 / 32), abs=0.06)
    assert ours["B3", "distance, copies at birth"] < 1e-3 < 0.3 < ours["B3", "distance, copies trained"]
    assert abs(ours["B6", "solidity at an edge, σ = 0"]) < 0.02
    assert ours["B8", "top-1, 2,048 × 4 with no windows"] < 0.1 < 0.9 < ours["B8", "top-1, 2,048 pairs, 2,048 × 4"]


def test_the_tables_show_the_setup_the_reports_figure_and_the_verdict(capsys):
    main(["probe", "b4", "--samples", "500"])
    printed, found = capsys.readouterr().out, run_probe("B4", 0, 500)
    assert found.setup in printed and "0.692" in printed and f"B4. Composition: {found.verdict}" in printed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("B10", "no probe B10"),
        ("--samples 3", "at least 500"),
        ("--samples 999999999", "at most 2,000,000"),
        ("B9 --samples 900", "no effect"),
    ],
)
def test_bad_options_are_named(options, cause, capsys):
    with pytest.raises(SystemExit):
        main(["probe", *options.split()])
    assert cause in capsys.readouterr().err
