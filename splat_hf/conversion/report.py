"""Measure a conversion on held-out inputs, beside its teacher and two controls.

The controls ask whether the splat memory earns its place: one switches it off, and the other spends the same bytes
on a longer plain window.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from tqdm.auto import tqdm

from ..evaluation.perplexity import perplexity
from ..evaluation.recall import passkey_recall
from ..modeling.cache import cache_bytes, carried_cache
from ..modeling.hosts.model import new_layer
from .calibration import Calibration
from .recipe import longest_input
from .teacher import as_teacher, on_device, splat_sites, standing_in

DEPTHS = (0.1, 0.35, 0.6)
RECALL_LENGTH = 512


class Report:
    """Call `before_distillation`, while the model still has its teacher's weights, and then `finish`."""

    calibration: Calibration

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.teacher_states: list[Tensor] = []

    def before_distillation(self, model: Any, calibration: Calibration) -> None:
        self.calibration = calibration
        with tqdm(total=2 if model.can_generate() else 1, desc="Measuring the controls", unit="model") as progress:
            with as_teacher(model):
                self.rows["teacher"] = self._measure(model)
            progress.update()
            if model.can_generate():
                window = same_memory_window(model)
                with window_only(model, window):
                    self.rows[f"window of {window}, same memory"] = self._measure(model)
                progress.update()

    def finish(self, model: Any) -> dict[str, Any]:
        """`rows` maps each variant to its figures. `shares` maps each splat layer to its splat read's mean weight."""
        rows = {"teacher": self.rows["teacher"]}
        shares: dict[int, float] = {}
        with tqdm(total=2 if model.config.window else 1, desc="Measuring the result", unit="model") as progress:
            rows["converted"] = self._measure(model)
            with _recording_shares(model, shares), torch.no_grad():
                model.base_model(**on_device(model, self.calibration.held_out[0]))
            progress.update()
            if model.config.window:
                with window_only(model, model.config.window):
                    rows["splat branch off"] = self._measure(model)
                progress.update()
        return {"rows": rows | self.rows, "softmax_layers": model.config.softmax_layers, "shares": shares}

    def _measure(self, model: Any) -> dict[str, Any]:
        return self._decoder_row(model) if model.can_generate() else self._encoder_row(model)

    def _decoder_row(self, model: Any) -> dict[str, Any]:
        length, tokenizer = self.calibration.length, self.calibration.preprocessor
        sequences = torch.cat([batch["input_ids"] for batch in self.calibration.held_out])
        # The sequences are one stretch of text, but each may open with a beginning-of-text token.
        opening = int(sequences[0, 0] == tokenizer.bos_token_id and sequences[:, 0].unique().numel() == 1)
        stretch = torch.cat([sequences[0, :opening], sequences[:, opening:].flatten()])[: longest_input(model.config)]
        row: dict[str, Any] = {"perplexity": {}, "cache_bytes": {}}
        for windows in (sequences[:2], stretch[None]) if len(stretch) > length else (sequences,):
            with _recording_cache(model, row["cache_bytes"], windows.shape[1]):
                row["perplexity"][windows.shape[1]] = perplexity(model, windows)
        recall_length = min(max(RECALL_LENGTH, 8 * model.config.window), length)
        if recall_length >= 128:
            found = passkey_recall(model, tokenizer, stretch[opening:].tolist(), recall_length, DEPTHS)
            row["passkey"] = {"length": recall_length, "found": sum(found), "trials": len(found)}
        return row

    @torch.no_grad()
    def _encoder_row(self, model: Any) -> dict[str, Any]:
        """Cosines to the teacher's last hidden states: of each token, and of each input's mean."""
        row: dict[str, Any] = {"token_cosine": {}, "pooled_cosine": {}}
        for index, batch in enumerate(self.calibration.held_out):
            states = model.base_model(**on_device(model, batch)).last_hidden_state.float().cpu()
            live = batch.get("attention_mask", torch.ones(states.shape[:2])).bool()
            if len(self.teacher_states) <= index:
                self.teacher_states.append(states)
            pair = [x * live.unsqueeze(-1) for x in (states, self.teacher_states[index])]
            name = ("long inputs", "short inputs")[index] if len(self.calibration.held_out) == 2 else f"batch {index}"
            row["token_cosine"][name] = cosine_similarity(pair[0], pair[1], dim=-1)[live].mean().item()
            row["pooled_cosine"][name] = cosine_similarity(pair[0].sum(1), pair[1].sum(1), dim=-1).mean().item()
        return row


def same_memory_window(model: Any) -> int:
    """The plain window whose keys and values take as many bytes as a splat layer's window and fp32 memory."""
    width = next(iter(splat_sites(model).values())).splat.anchors.shape[-1]
    memory = 2 * model.config.num_anchors * (width + 1) * 4
    return min(model.config.window + memory // (2 * width * model.dtype.itemsize), longest_input(model.config))


@contextmanager
def window_only(model: Any, window: int) -> Iterator[None]:
    """Give each splat layer this window, and close its gate."""
    config = copy.deepcopy(model.config)
    config.update({"window": window, "num_anchors": 1, "sinks": config.sinks if config.window else 4})

    def closed(site: Any) -> nn.Module:
        layer = new_layer(site, config).requires_grad_(False)
        layer.gate_bias.fill_(-torch.inf)
        return layer

    with torch.random.fork_rng([]), standing_in(model, closed):
        yield


@contextmanager
def _recording_cache(model: Any, sizes: dict[int, int], length: int) -> Iterator[None]:
    def use_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"use_cache": True}

    def record(module: nn.Module, args: Any, output: Any) -> None:
        sizes[length] = cache_bytes(*carried_cache(output).values())

    with model.register_forward_pre_hook(use_cache, with_kwargs=True), model.register_forward_hook(record):
        yield


@contextmanager
def _recording_shares(model: Any, shares: dict[int, float]) -> Iterator[None]:
    indices = {site.splat: index for index, site in splat_sites(model).items()}

    def record(layer: Any, args: tuple[Any, ...]) -> None:
        shares[indices[layer]] = layer.diagnose(*args)["share"].mean().item()

    handles = [layer.register_forward_pre_hook(record) for layer in indices]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
