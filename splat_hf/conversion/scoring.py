"""Fit a layer's scorer to the measured importance.

Among the keys beyond a query's window, softmax over j of (s_j + slope · j) should say where its importance lies. The
cross-entropy of that needs only the sums by key and by query, and so takes linear time.
"""

from typing import Any

import torch
from torch import Tensor

from ..modeling.attached.scorer import HIDDEN

STEPS, STEP_TOKENS = 160, 8192
# The slope is fitted for each UNIT tokens. It tells which key is read next, but a slot is held for all later queries,
# so a part of it serves. A head with no slope at all would fill with old tokens for good.
UNIT, SLOPE_SHARE, LEAST_SLOPE = 1024, 0.25, 1.0


class ScorerFit:
    """Call it with each of `batches` batches: keys and values [B, H, T, D], and their importance [B, 2, H, T]."""

    def __init__(self, layer: Any, batches: int) -> None:
        self.layer, self.scorer, self.steps, self.fresh = layer, layer.scorer, -(-STEPS // batches), True
        self.slope = torch.full_like(self.scorer.slope, 2.0)
        rates = (self.scorer.inner, 3e-3, 3.0), (self.scorer.outer, 2e-2, 0.3), (self.slope, 0.2, 0.0)
        groups = [{"params": [tensor], "lr": rate, "weight_decay": decay} for tensor, rate, decay in rates]
        self.tensors = [tensor for tensor, *_ in rates]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: 1 - step / (batches * self.steps)
        )

    def __call__(self, key: Tensor, value: Tensor, importance: Tensor) -> None:
        scorer, (rows, _, length, _), window = self.scorer, key.shape, self.layer.window
        contest = slice(self.layer.sinks, length - window)
        generator = torch.Generator().manual_seed(rows)
        if self.fresh:
            both = torch.cat([key[:8], value[:8]], dim=1)[:, :, contest].transpose(1, 2).flatten(2).float()
            scorer.center.copy_(both.mean(dim=(0, 1)))
            scorer.spread.copy_(both.std(dim=(0, 1)) + 1e-4)
            scorer.inner[:, :HIDDEN] = (
                torch.randn(len(scorer.inner), HIDDEN, generator=generator) / len(scorer.inner) ** 0.5
            )
            self.fresh = False
        features = scorer.features(key[:, :, contest], value[:, :, contest])
        importance = importance.to(key.device)
        importance = importance / (importance[:, 0].sum(dim=2, keepdim=True).mean(dim=0) + 1e-30)
        by_key, by_query = importance[:, 0, :, contest], importance[:, 1, :, contest.start + window :]
        arrival = torch.arange(features.shape[1], device=key.device) / UNIT
        order = torch.cat([torch.randperm(rows, generator=generator) for _ in range(self.steps)])
        for tensor in self.tensors:
            tensor.requires_grad_(True)
        for chosen in order.split(min(max(STEP_TOKENS // length, 1), rows))[: self.steps]:
            with torch.enable_grad():
                scores = scorer.worth(features[chosen]) + self.slope * arrival
                scores = scores - scores.detach().amax(dim=-1, keepdim=True)
                totals = (scores.exp().cumsum(dim=-1) + 1e-30).log()
                ((by_query[chosen] * totals).sum() - (by_key[chosen] * scores).sum()).backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
        for tensor in self.tensors:
            tensor.requires_grad_(False)
        scorer.slope.copy_(self.slope.clamp_min(LEAST_SLOPE) * SLOPE_SHARE / UNIT)
