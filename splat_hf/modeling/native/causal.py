"""The causal splat block: linear attention over concatenated oriented codes (AbstractPhil's causal hub).

Shapes: B batch, T tokens, W hidden size, M codebooks, K anchors, F = 2·M·K code width.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus
from transformers import initialization
from transformers.cache_utils import Cache

from ...configuration.blocks import CausalOptions, check_option
from ...ops.codes import concatenated_code, step_codes, unit_vectors
from ...ops.delta import delta_scan, delta_step
from ...ops.mass import divide_by_mass
from ...ops.position import document_starts, live_tokens, next_positions, previous_tokens, zero_padding
from ...ops.precision import cast, span_length, state_dtype
from ...ops.scan import causal_scan
from ...ops.step import scan_step, step_positions_
from ..cache import State, state_layer
from .codebook import (
    CodebookLayer,
    are_plain,
    check_input,
    join_tokens,
    optional_parameter,
    refuse_open_length,
    split_tokens,
)

MASS_FLOOR = 1e-12
# At birth a key is half about the previous token, so a query can find what followed a token like its own.
_INITIAL_SHIFT = {"query": 0.0, "key": 0.5, "value": 0.0}


class _Access(NamedTuple):
    """All that the weights decide about how some tokens write and read. Each is [B, 1, T, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor | None
    beta: Tensor | None


class CausalSplatAttention(CodebookLayer):
    """Each token writes itself into a fixed-size memory under its key code, and reads the memory with its query code.

    A read is linear in the values, so the memory holds the tokens themselves, and `v_proj` and `o_proj` both act on
    the read. A long input then pays for their product once instead of for two projections.

    Args:
        hidden_size: the width of input and output.
        layer_index: this layer's place in a `Cache`.
        **options: the fields of `CausalOptions`.

    >>> from transformers import DynamicCache
    >>> layer, cache, x = CausalSplatAttention(32), DynamicCache(), torch.randn(1, 9, 32)
    >>> prompt, step = layer(x[:, :8], cache=cache), layer(x[:, 8:], cache=cache)
    >>> torch.allclose(step, layer(x)[:, 8:], atol=1e-5)
    True
    """

    def __init__(self, hidden_size: int, *, layer_index: int = 0, **options: Any) -> None:
        settings = CausalOptions.from_keywords(hidden_size, options)
        check_option("layer_index", layer_index)
        super().__init__((settings.num_codebooks, settings.num_anchors, settings.address_dim), settings.train_codebooks)
        self.options = settings
        self.layer_index = layer_index
        self.q_proj = nn.Linear(hidden_size, settings.num_codebooks * settings.address_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, settings.num_codebooks * settings.address_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.shift = optional_parameter(settings.token_shift, len(_INITIAL_SHIFT) * hidden_size)
        self.decay_weight = optional_parameter(settings.learned_decay, hidden_size)
        self.decay_bias = optional_parameter(settings.learned_decay, 1)
        self.beta_weight = optional_parameter(settings.write_rule == "delta", hidden_size)
        self.beta_bias = optional_parameter(settings.write_rule == "delta", 1)
        self.dropout = nn.Dropout(settings.dropout)
        self.reset_splat_parameters()

    def reset_splat_parameters(self) -> None:
        super().reset_splat_parameters()
        for parameter in (self.decay_weight, self.beta_weight, self.beta_bias):
            if parameter is not None:
                initialization.zeros_(parameter)
        if self.decay_bias is not None:  # softplus(bias) = ln 2 / half_life
            initialization.constant_(self.decay_bias, math.log(math.expm1(math.log(2) / self.options.half_life)))
        if self.shift is not None:
            shares = self.shift.new_tensor(list(_INITIAL_SHIFT.values()))
            initialization.copy_(self.shift, shares.repeat_interleave(self.options.hidden_size))

    def address_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that decide where tokens are written and read, and how long they last."""
        yield from self.parameters(recurse=False)
        yield from self.q_proj.parameters()
        yield from self.k_proj.parameters()

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Attend over x [B, T, W], and over the earlier tokens that `cache` has seen.

        The last T columns of `attention_mask` mark the live tokens with 1. `position_ids` [B, T] only mark packed
        documents: one starts wherever they do not follow on.
        """
        check_input(x, self.options.hidden_size)
        if self.beta_weight is not None:
            refuse_open_length(x, 'write_rule="delta"')
        live = live_tokens(attention_mask, x)
        if cache is None:
            return self.dropout(self._attend(x, live, document_starts(position_ids, live, x), {}))
        layer = state_layer(cache, self.layer_index)
        record: Any = [] if layer.record_past else None

        def run(before: "State | None", count: int) -> "tuple[Tensor, State]":
            state = dict(before or {})
            if before and _is_eager_step(x, position_ids):
                return self._step(x, live, position_ids, state), state
            bounds = next_positions(position_ids, live, x, state.get("positions"))
            starts = document_starts(position_ids, live, x, bounds)
            state["positions"] = bounds[:, count : count + 1].clone()
            if count < x.shape[1]:
                return self._replay(x, live, starts, state, record, count), state
            return self._attend(x, live, starts, state, record), state

        output = layer.advance(run, x.shape[1])
        return self.dropout(output) if self.dropout.training else output

    def _step(self, x: Tensor, live: Tensor | None, position_ids: Tensor | None, state: State) -> Tensor:
        """One token, in the fewest calls."""
        with torch.inference_mode():  # which spares each call the bookkeeping of views that `no_grad` keeps
            # A CPU answers without a wait, and most steps have no padding and start no document.
            live = None if live is None or (x.is_cpu and live.all()) else live
            advanced, starts = dict(state), step_positions_(state["positions"], position_ids, live)
            starts = None if starts is None or (x.is_cpu and not starts.any()) else starts
            read, _ = self._scan(self._access(x, live, starts, advanced, step=True), starts, advanced)
            value = self.v_proj(cast(read, x.dtype))
        # A tensor made in inference mode could not be changed outside it, so the new ones are copied.
        state |= {name: tensor.clone() for name, tensor in advanced.items() if tensor is not state[name]}
        return self.o_proj(value)

    def _attend(
        self, x: Tensor, live: Tensor | None, starts: Tensor | None, state: State, record: list[_Access] | None = None
    ) -> Tensor:
        """Go through x in spans, so that time and working memory per token do not depend on the length."""
        batch, length, width = x.shape
        code_width = 2 * self.options.num_codebooks * self.options.num_anchors
        span = span_length(x, 4 * batch * max(width, code_width), self.options.chunk_size)
        project = self._projection(x)

        def attend(x: Tensor, live: Tensor | None, starts: Tensor | None) -> Tensor:
            access = self._access(x, live, starts, state)
            if record is not None:
                record.append(access)
            return project(cast(self._scan(access, starts, state)[0], x.dtype))

        return join_tokens((attend(*tokens) for tokens in split_tokens(span, x, live, starts)), length)

    def _replay(
        self, x: Tensor, live: Tensor | None, starts: Tensor | None, state: State, accesses: list[_Access], count: int
    ) -> Tensor:
        """Write a call's first `count` tokens again as they were recorded: the weights may have changed since."""
        x, live, starts = split_tokens(count, x, live, starts)[0]
        fields: Any = (
            None if parts[0] is None else torch.cat(parts, dim=2)[:, :, :count] for parts in zip(*accesses, strict=True)
        )
        if self.shift is not None:
            _, state["previous"] = previous_tokens(x, live, starts, state.get("previous"))
        return self._scan(_Access(*fields), starts, state)[0]

    def _projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """o_proj after v_proj, in whichever order is cheaper for x."""
        batch, length, width = x.shape
        if torch.compiler.is_exporting() or batch * length <= 2 * width or not are_plain(self.v_proj, self.o_proj):
            return lambda read: self.o_proj(self.v_proj(read))
        # Calling the two projections, rather than multiplying their weights, keeps offload hooks working.
        product = self.o_proj(self.v_proj(torch.eye(width, dtype=x.dtype, device=x.device)))
        return lambda read: linear(read, product.mT)

    def _access(
        self, x: Tensor, live: Tensor | None, starts: Tensor | None, state: State, step: bool = False
    ) -> _Access:
        """Address one span, and leave its last token in `state`."""
        x = for_query = for_key = value = zero_padding(x, live)
        if self.shift is not None:
            previous, state["previous"] = previous_tokens(x, live, starts, state.get("previous"))
            shares = cast(self.shift, x.dtype).chunk(len(_INITIAL_SHIFT))
            for_query, for_key, value = (torch.lerp(x, previous, share) for share in shares)
        query, key = self._address(self.q_proj(for_query), self.k_proj(for_key), live, step)
        log_decay = None
        if self.decay_weight is not None:
            log_decay = -softplus(_gate(x, self.decay_weight, self.decay_bias))
            log_decay = log_decay if live is None else log_decay * live.unsqueeze(1)
        beta = None if self.beta_weight is None else _gate(x, self.beta_weight, self.beta_bias).sigmoid()
        return _Access(query, key, value.unsqueeze(1), log_decay, beta)

    def _address(self, query: Tensor, key: Tensor, live: Tensor | None, step: bool) -> tuple[Tensor, ...]:
        """The codes of both, [B, 1, T, F], with zeros for padding."""
        codebooks = self.anchors, self.options.temperature
        if not step:
            return tuple(zero_padding(concatenated_code(x, *codebooks), live).unsqueeze(1) for x in (query, key))
        codes = step_codes(query, key, *codebooks)
        return (codes if live is None else codes.mul_(live.view(-1, 1, 1, 1))).unbind()

    def _scan(self, access: _Access, starts: Tensor | None, state: State) -> tuple[Tensor, Tensor | None]:
        """Advance the memory in `state`. Returns the reads [B, T, W], and their masses [B, 1, T] if any."""
        query, key, value, log_decay, beta = access
        context: dict[str, Any] = {"log_decay": log_decay, "starts": starts, "state": state.get("memory")}
        context["chunk_size"] = self.options.chunk_size
        if beta is not None:
            delta = delta_step if key.shape[2] == 1 else delta_scan
            read, state["memory"] = delta(unit_vectors(query), unit_vectors(key), value, beta, **context)
            return read.squeeze(1), None
        scan = scan_step if key.shape[2] == 1 else causal_scan
        numerator, mass, state["memory"] = scan(query, key, value, **context)
        return divide_by_mass(numerator, mass, MASS_FLOOR).squeeze(1), mass

    @torch.no_grad()
    def diagnose(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> dict[str, Tensor]:
        """The live tokens' write "codes" [tokens, M, 2K] and read "mass" [tokens], and the "anchors".

        It takes the arguments of `forward` and leaves `cache` alone. The delta write never divides: its mass is 1.
        """
        live = live_tokens(attention_mask, x)
        starts = document_starts(position_ids, live, x)
        access = self._access(x, live, starts, {})
        _, mass = self._scan(access, starts, {})
        live = torch.ones_like(x[..., 0], dtype=torch.bool) if live is None else live
        mass = torch.ones_like(live, dtype=state_dtype(x)) if mass is None else mass[:, 0]
        codes = access.key[:, 0][live].unflatten(-1, (self.options.num_codebooks, -1))
        return {"codes": codes, "anchors": self.anchors.detach(), "mass": mass[live]}


def _is_eager_step(x: Tensor, position_ids: Tensor | None) -> bool:
    """Whether x is one token that needs no graph. Positions of a wrong shape are left to the path that refuses them."""
    fits = position_ids is None or position_ids.shape in ((1, 1), (x.shape[0], 1))
    return x.shape[1] == 1 and fits and not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def _gate(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """One logit per token, [B, 1, T], in fp32 or better."""
    return (cast(x @ cast(weight, x.dtype), state_dtype(x)) + bias).unsqueeze(1)
