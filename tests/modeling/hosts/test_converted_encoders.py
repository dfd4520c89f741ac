"""What every converted encoder must do, and the heads of every family."""

import functools
from pathlib import Path

import pytest
import torch
import transformers
from tiny import DECODERS, ENCODERS, PAD, tiny_converted, tiny_host, tokens
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel

from splat_hf import SplatConfig, convert
from splat_hf.configuration.config import AUTO_CLASSES
from splat_hf.conversion.attach import auto_class
from splat_hf.modeling.cache import carried_cache

close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)
TEXT_ENCODERS = [family for family in ENCODERS if family != "vit"]


def heads_of(family):
    config = AutoConfig.for_model(family)
    names = [name for name in AUTO_CLASSES if name in SplatConfig(config).to_dict()["auto_map"]]
    return [name for name in names if auto_class(config, host_name(config, name)) is getattr(transformers, name)]


def host_name(config, auto):
    return getattr(getattr(transformers, auto)._model_mapping.get(type(config), None), "__name__", None)


@pytest.mark.parametrize(("family", "head"), [(f, head) for f in ENCODERS + DECODERS for head in heads_of(f)])
@torch.no_grad()
def test_every_head_equals_its_teacher_within_the_window_and_survives_saving(family, head, tmp_path):
    auto = getattr(transformers, head)
    inputs = torch.randn(2, 3, 24, 24) if family == "vit" else tokens(*[2] * (1 + ("Choice" in head)), 37)
    model = tiny_converted(family, auto, window=37)
    assert type(model).__name__ == AUTO_CLASSES[head]
    got, want = (each(inputs, output_hidden_states=True) for each in (model, tiny_host(family, auto)))
    close((got[0], got.hidden_states), (want[0], want.hidden_states))
    model.save_pretrained(tmp_path)
    loaded, info = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="the table lists the heads of later versions")
def test_the_docs_list_the_tested_families_and_their_heads():
    def row(family):
        heads = ", ".join(name.removeprefix("AutoModel").removeprefix("For") or "base" for name in heads_of(family))
        return f"| `{family}` | {'decoder' if family in DECODERS else 'encoder'} | {heads} |"

    table = "\n".join(["| Family | Kind | Heads |", "|---|---|---|", *map(row, DECODERS + ENCODERS)])
    text = (Path(__file__).parents[3] / "docs" / "hosts.md").read_text(encoding="utf-8")
    assert f"\n{table}\n\n" in f"{text}\n", f"docs/hosts.md should hold:\n{table}"


@pytest.mark.parametrize(
    ("family", "window", "anchors", "kept"), [("bert", 64, 16, []), ("bert", 0, 64, []), ("vit", 64, 16, [2])]
)
def test_by_default_text_keeps_no_softmax_layer_and_a_window_needs_fewer_anchors(family, window, anchors, kept):
    config = convert(tiny_host(family, AutoModel, num_hidden_layers=4), window=window).config
    assert (config.num_anchors, config.softmax_layers) == (anchors, kept)


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", TEXT_ENCODERS)
def test_each_padded_row_equals_its_run_alone_even_with_nan_in_the_padding(family, side, window):
    model, ids = tiny_converted(family, AutoModel, window=window, sinks=window // 2), tokens(4, 40)
    live = torch.arange(40) < torch.tensor([[3], [11], [40], [0]])
    live = live.flip(1) if side == "left" else live
    embeds = model.get_input_embeddings()(ids).masked_fill(~live[..., None], torch.nan)
    position_ids = (live.cumsum(dim=1) - 1).clamp_min(0) + (PAD + 1 if "roberta" in family else 0)
    states = model(inputs_embeds=embeds, attention_mask=live.float(), position_ids=position_ids).last_hidden_state
    states.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)
    for row in range(3):
        close(states[row, live[row]], model(ids[row, live[row]][None]).last_hidden_state[0])


@pytest.mark.parametrize("family", TEXT_ENCODERS)
@torch.no_grad()
def test_the_first_token_hears_of_the_last_through_splat_alone(family):
    model, ids = tiny_converted(family, AutoModel, softmax_layers=[]), tokens(1, 60)
    edited = torch.cat([ids[:, :50], tokens(1, 10, seed=1)], dim=1)
    assert (model(ids)[0][0, 0] - model(edited)[0][0, 0]).abs().max() > 1e-3


@pytest.mark.parametrize(("family", "limit"), [("bert", 300), ("roberta", 300 - PAD - 1), ("gpt2", 300), ("opt", 300)])
@torch.no_grad()
def test_an_input_beyond_the_hosts_positions_is_refused_with_the_limit(family, limit):
    model = convert(tiny_host(family, AutoModel, max_position_embeddings=300), window=4)
    assert model(tokens(1, limit))[0].shape[1] == limit
    with pytest.raises(ValueError, match=f"positions for {limit}"):
        model(tokens(1, limit + 1))
    if family in DECODERS:
        with pytest.raises(ValueError, match=f"positions for {limit}"):
            model(tokens(1, 1), **carried_cache(model(tokens(1, limit), use_cache=True)))
