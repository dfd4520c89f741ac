"""Measure a conversion on held-out inputs, beside its teacher and the controls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from tqdm.auto import tqdm

from ..evaluation.perplexity import token_losses
from ..evaluation.recall import needle_recall
from ..modeling.cache import cache_bytes, carried_cache
from .calibration import Calibration
from .controls import CONVERTED, KEYDIFF, SLOTS_ALONE, WINDOW, control
from .recipe import longest_input
from .teacher import as_teacher, fast_matmuls, in_mode, on_device, splat_sites

DEPTHS = (0.05, 0.17, 0.3, 0.42, 0.55, 0.7)
SHORTEST_RECALL = 1024
OTHER_BUDGETS = (1 / 10, 1 / 3)


class Report:
    """Call `before_distillation`, while the model still has its teacher's weights, and then `finish`."""

    calibration: Calibration

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.teacher_states: list[Tensor] = []

    def before_distillation(self, model: Any, calibration: Calibration) -> None:
        self.calibration = calibration
        with fast_matmuls(model, calibration.held_out[0]), as_teacher(model):
            self.rows["teacher"] = self._measure(model)

    def finish(self, model: Any) -> dict[str, Any]:
        """`rows` maps each variant to its figures, and `budgets` holds those of smaller caches.

        `slots` maps each splat layer to its heads' slots, and `shares` to its splat read's mean weight.
        """
        config, budgets, shares = model.config, [], {}
        names = [
            CONVERTED,
            *[SLOTS_ALONE, KEYDIFF] * bool(config.slots),
            *[WINDOW] * bool(config.window or model.can_generate()),
        ]
        smaller = sorted({round(config.slots * part) for part in OTHER_BUDGETS} - {0}) if model.can_generate() else []
        runs = [(name, None) for name in names] + [(name, slots) for slots in smaller for name in names[:2]]
        with fast_matmuls(model, self.calibration.held_out[0]), torch.no_grad():
            for name, slots in tqdm(runs, desc="Report", unit="model"):
                with control(model, name, slots):
                    if slots is None:
                        self.rows[name] = self._measure(model)
                    else:
                        budgets.append({"model": name, "slots": slots} | self._decoder_row(model, recall=False))

            def sharing(module: Any) -> Any:
                def run(*inputs: Any) -> Tensor:
                    shares[module.splat_site.layer] = module.splat.diagnose(*inputs)["share"].mean().nan_to_num().item()
                    return module.splat(*inputs)

                return run

            with in_mode(model, sharing):
                model.base_model(**on_device(model, self.calibration.held_out[0]))
        slots_of = {index: site.splat.slots for index, site in splat_sites(model).items() if config.slots}
        layers = {"softmax_layers": config.softmax_layers, "slots": slots_of, "shares": shares}
        return {"rows": self.rows, "budgets": budgets} | layers

    def _measure(self, model: Any) -> dict[str, Any]:
        return self._decoder_row(model, recall=True) if model.can_generate() else self._encoder_row(model)

    def _decoder_row(self, model: Any, recall: bool) -> dict[str, Any]:
        """The held-out text in the longest windows that the teacher takes. A shorter length is their beginning."""
        tokenizer = self.calibration.preprocessor
        sequences = torch.cat([batch["input_ids"] for batch in self.calibration.held_out])
        # The sequences are one stretch of text, but each may open with a beginning-of-text token.
        opening = int(sequences[0, 0] == tokenizer.bos_token_id and sequences[:, 0].unique().numel() == 1)
        text = sequences[:, opening:].flatten()
        room = min(len(text), longest_input(model.config) - opening)
        windows = [torch.cat([sequences[0, :opening], part]) for part in text.unfold(0, room, room)]
        longest, sizes = len(windows[0]), [0]
        with _recording_cache(model, sizes):
            losses = torch.stack([token_losses(model, window) for window in windows])
        lengths = sorted({max(longest // 8, 2), max(longest // 2, 2), longest})
        row = {"perplexity": {n: math.exp(losses[:, : n - 1].mean()) for n in lengths}, "cache_bytes": sizes[0]}
        if recall and longest >= SHORTEST_RECALL:
            found = needle_recall(model, tokenizer, text.tolist(), longest, DEPTHS)
            row["passkey"] = {"length": longest, "found": sum(found), "trials": len(found)}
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


@contextmanager
def _recording_cache(model: Any, sizes: list[int]) -> Iterator[None]:
    def use_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"use_cache": True}

    def record(module: Any, args: Any, output: Any) -> None:
        sizes[0] = max(sizes[0], cache_bytes(*carried_cache(output).values()))

    trunk = model.get_decoder()
    with trunk.register_forward_pre_hook(use_cache, with_kwargs=True), trunk.register_forward_hook(record):
        yield
