"""Measure a conversion on held-out inputs, beside its teacher and the controls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, nll_loss
from tqdm.auto import tqdm

from ..configuration.stacks import is_decoder
from ..evaluation.perplexity import token_losses
from ..evaluation.recall import needle_recall
from ..modeling.attached.diagnosis import diagnose
from ..modeling.cache import cache_bytes, carried_cache
from .answers import answer_length, answered
from .controls import CONVERTED, KEYDIFF, SLOTS_ALONE, WINDOW, control
from .extension import in_chunks
from .inputs import Batch, Calibration
from .logits import head_inputs, next_token_losses
from .recipe import longest_input
from .teacher import as_teacher, fast_matmuls, in_mode, outputs, run_trunk, splat_sites

DEPTHS = (0.05, 0.17, 0.3, 0.42, 0.55, 0.7)
SHORTEST_RECALL, LONGEST_RECALL = 1024, 4096
TEXT_BATCHES = ("long inputs", "short inputs", "extended inputs")
OTHER_BUDGETS = (1 / 10, 1 / 3)


class Report:
    """Call `before_distillation`, while the model still has its teacher's weights, and then `finish`."""

    calibration: Calibration
    sample: Batch  # one that every splat layer reads

    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.teacher_states: list[Tensor] = []

    def before_distillation(self, model: Any, calibration: Calibration) -> None:
        self.calibration, self.sample = calibration, calibration.held_out[0]
        with fast_matmuls(model, self.sample), as_teacher(model):
            if model.config.is_encoder_decoder:
                self.sample = answered(model, self.sample, answer_length(model, calibration.length), seed=0)
            self.rows["teacher"] = self._measure(model, calibration.limit)

    def finish(self, model: Any) -> dict[str, Any]:
        """`rows` maps each variant to its figures, and `budgets` holds those of smaller caches.

        `slots` maps each splat layer to its heads' slots, and `shares` to its splat read's mean weight.
        `exact_tokens` are an encoder's, which the rows are measured without.
        """
        config, budgets, shares = model.config, [], {}
        names = [
            CONVERTED,
            *[SLOTS_ALONE, KEYDIFF] * bool(config.slots and is_decoder(config.backbone_config)),
            *[WINDOW] * bool(config.window or _writes(model)),
        ]
        smaller = sorted({round(config.slots * part) for part in OTHER_BUDGETS} - {0}) if _writes(model) else []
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
                    share = diagnose(module.splat, *inputs)["share"]
                    shares[module.splat_site.layer] = share.mean().nan_to_num().item()
                    return module.splat(*inputs)

                return run

            with in_mode(model, sharing):
                run_trunk(model, self.sample)
        slots_of = {index: splat_sites(model)[index].splat.slots for index in config.cached_layers if config.slots}
        layers = {"softmax_layers": config.softmax_layers, "slots": slots_of, "shares": shares}
        exact_tokens = None if is_decoder(config.backbone_config) else config.exact_tokens
        return {"rows": self.rows, "budgets": budgets, "exact_tokens": exact_tokens} | layers

    def _measure(self, model: Any, limit: int | None = None) -> dict[str, Any]:
        """A teacher reads more than `limit` tokens in chunks."""
        if _writes(model):
            return self._decoder_row(model, recall=not self.calibration.limit, limit=limit)
        row = self._encoder_row(model, limit)
        if model.can_generate():
            loss = _losses(outputs(model, self.sample), self.sample["decoder_input_ids"]).mean()
            row["answer_perplexity"] = math.exp(loss)
        return row

    def _decoder_row(self, model: Any, recall: bool, limit: int | None = None) -> dict[str, Any]:
        """The held-out text in the longest windows that the teacher takes. A shorter length is their beginning."""
        tokenizer = self.calibration.preprocessor
        sequences = torch.cat([batch["input_ids"] for batch in self.calibration.held_out])
        # The sequences are one stretch of text, but each may open with a beginning-of-text token.
        opening = int(sequences[0, 0] == tokenizer.bos_token_id and sequences[:, 0].unique().numel() == 1)
        text = sequences[:, opening:].flatten()
        room = min(len(text), longest_input(model.config.backbone_config) - opening)
        windows = [torch.cat([sequences[0, :opening], part]) for part in text.unfold(0, room, room)]
        longest, sizes = len(windows[0]), [0]
        with _recording_cache(model, sizes):
            if limit is None:
                losses = torch.stack([token_losses(model, window) for window in windows])
            else:
                read = partial(in_chunks, partial(head_inputs, model), limit=limit)
                losses = torch.cat([next_token_losses(model, read({"input_ids": x[None]}), x[None]) for x in windows])
        lengths = sorted({max(longest // 8, 2), max(longest // 2, 2), longest})
        row = {"perplexity": {n: math.exp(losses[:, : n - 1].mean()) for n in lengths}, "cache_bytes": sizes[0]}
        if recall and longest >= SHORTEST_RECALL:
            length = min(longest, LONGEST_RECALL)
            found = needle_recall(model, tokenizer, text.tolist(), length, DEPTHS)
            row["passkey"] = {"length": length, "found": sum(found), "trials": len(found)}
        return row

    @torch.no_grad()
    def _encoder_row(self, model: Any, limit: int | None) -> dict[str, Any]:
        """Cosines to the teacher's last hidden states: of each token, and of each input's mean."""
        row: dict[str, Any] = {"token_cosine": {}, "pooled_cosine": {}}
        texts = "attention_mask" in self.sample
        for index, batch in enumerate(self.calibration.held_out):
            states = in_chunks(lambda x: run_trunk(model, x).last_hidden_state[None], batch, limit)[0].float().cpu()
            live = batch.get("attention_mask", torch.ones(states.shape[:2])).bool()
            if len(self.teacher_states) <= index:
                self.teacher_states.append(states)
            pair = [x * live.unsqueeze(-1) for x in (states, self.teacher_states[index])]
            name = TEXT_BATCHES[index] if texts else f"batch {index}"
            row["token_cosine"][name] = cosine_similarity(pair[0], pair[1], dim=-1)[live].mean().item()
            row["pooled_cosine"][name] = cosine_similarity(pair[0].sum(1), pair[1].sum(1), dim=-1).mean().item()
        return row


def _writes(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


def _losses(log_probabilities: Tensor, ids: Tensor) -> Tensor:
    return nll_loss(log_probabilities[:, :-1].mT, ids[:, 1:].to(log_probabilities.device), reduction="none").cpu()


@contextmanager
def _recording_cache(model: Any, sizes: list[int]) -> Iterator[None]:
    def use_cache(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"use_cache": True}

    def record(module: Any, args: Any, output: Any) -> None:
        sizes[0] = max(sizes[0], cache_bytes(*carried_cache(output).values()))

    trunk = model.base_model.get_decoder()  # some hosts call their head `decoder`
    with trunk.register_forward_pre_hook(use_cache, with_kwargs=True), trunk.register_forward_hook(record):
        yield
