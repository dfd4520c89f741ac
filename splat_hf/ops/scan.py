"""Causal linear attention over codes, as a chunked scan.

    S_t = exp(log_decay_t) · (0 if starts_t else S_{t-1}) + key_t ⊗ [value_t, 1]
    [numerator_t, mass_t] = query_tᵀ S_t

Shapes: B batch, Hq query heads, H key/value heads, G = Hq / H, T tokens, F code width, V value width,
N chunks of C tokens. Chunked tensors are [N, B, H, G·C, ·]: the query heads that share a state are rows of one matmul.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

from .precision import NEGLIGIBLE, cast, matmul_dtype, no_autocast, span_length, state_dtype

# A log-decay that forgets everything. Unlike -inf, it can be multiplied by a zero mask.
FORGET = -1e4
# From this many numbers in a head's state, a CPU is faster updating one state in place than keeping one for each chunk.
LARGE_STATE = 2**18


class ChunkDecay(NamedTuple):
    """What is left of a write after the decays within its chunk."""

    pairs: Tensor  # [..., C, C]: token j's write when token i reads it; 0 for j > i
    since_start: Tensor  # [..., C, 1]: the entering state when token i reads it
    until_end: Tensor  # [..., C, 1]: token j's write at the chunk's end
    whole: Tensor  # [..., 1, 1]: the entering state at the chunk's end


def decay_factor(log_decay: Tensor) -> Tensor:
    """exp(log_decay), with negligible factors exactly zero."""
    return threshold(log_decay.clamp_min(math.log(NEGLIGIBLE) - 1).exp(), NEGLIGIBLE, 0.0)


def chunk_decay(log_decay: Tensor) -> ChunkDecay:
    """The decay factors of chunks whose log-decays are [..., C]."""
    size = log_decay.shape[-1]
    lower = log_decay.new_ones(size, size).tril()
    # Each pair sums its own stretch. A difference of two running sums would lose digits after a hard decay,
    # and let one packed document disturb the rounding of the next.
    stretches = (log_decay.unsqueeze(-1) * lower.tril(-1)).cumsum(dim=-2)
    pairs = decay_factor(stretches) * lower
    since_start = decay_factor(log_decay.cumsum(dim=-1)).unsqueeze(-1)
    return ChunkDecay(pairs, since_start, pairs[..., -1, :].unsqueeze(-1), since_start[..., -1:, :])


def merge_starts(log_decay: Tensor | None, starts: Tensor | None, key: Tensor) -> Tensor | None:
    """One log-decay [B, H, T] in the state's dtype, in which a document's first token forgets everything."""
    if log_decay is not None:
        log_decay = log_decay.to(state_dtype(key)).clamp_min(FORGET).expand(key.shape[:3])
    if starts is None:
        return log_decay
    if log_decay is None:
        log_decay = key.new_zeros(key.shape[:3], dtype=state_dtype(key))
    return log_decay.masked_fill(starts.unsqueeze(1), FORGET)


def span_sizes(length: int, span: int, chunk_size: int) -> list[int]:
    """Cut `length` into spans of whole chunks and a last, shorter chunk, so that nothing needs padding."""
    whole = length - length % chunk_size
    return [size for size in [span] * (whole // span) + [whole % span, length - whole] if size]


def _fold(x: Tensor, heads: int, size: int) -> Tensor:
    """[B, H·G, N·C, W] -> [N, B, H, G·C, W]"""
    return x.unflatten(2, (-1, size)).unflatten(1, (heads, -1)).movedim(3, 0).contiguous().flatten(3, 4)


def _unfold(x: Tensor, size: int) -> Tensor:
    """[N, B, H, G·C, W] -> [B, H·G, N·C, W]"""
    return x.unflatten(3, (-1, size)).movedim(0, 3).flatten(3, 4).flatten(1, 2)


def _scale_rows_(x: Tensor, factor: Tensor) -> Tensor:
    """Multiply [N, B, H, G·C, W] in place by a factor [N, B, H, C, ·] that its G query heads share."""
    x.unflatten(3, (-1, factor.shape[3])).mul_(factor.unsqueeze(3))
    return x


def _causal_(scores: Tensor, decay: ChunkDecay | None) -> Tensor:
    """Mask and decay scores [N, B, H, G·C, C] in place."""
    if decay is not None:
        return _scale_rows_(scores, decay.pairs)
    size = scores.shape[-1]
    return _scale_rows_(scores, scores.new_ones(1, 1, 1, size, size).tril())


def _carry(
    state: Tensor, left: Tensor, right: Tensor, decay: ChunkDecay | None, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Run one fp32 state through the chunks, each of which adds leftᵀ right.

    Returns the state that each chunk met, and the last one. One buffer holds the writes and then the states.
    """
    count = left.shape[0]
    states = state.new_empty(count + 1, *state.shape)
    if torch.compiler.is_compiling() or left.dtype != state.dtype:
        (states[:-1] if reverse else states[1:]).copy_(left.mT @ right)
    else:
        torch.matmul(left.mT, right, out=states[:-1] if reverse else states[1:])
    states[-1 if reverse else 0] = state
    for chunk in reversed(range(count)) if reverse else range(count):
        before, after = (chunk + 1, chunk) if reverse else (chunk, chunk + 1)
        if decay is None:
            states[after].add_(states[before])
        else:
            states[after].addcmul_(states[before], decay.whole[chunk])
    return (states[1:], states[0].clone()) if reverse else (states[:-1], states[-1].clone())


class _Span(NamedTuple):
    """One span in chunks, with what both the forward and the backward pass derive from it."""

    query: Tensor
    key: Tensor
    value: Tensor  # with a column of ones, whose read is the mass
    written: Tensor  # `value` as it reaches the chunk's end
    decay: ChunkDecay | None
    scores: Tensor


def _prepare(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, size: int) -> _Span:
    heads = key.shape[1]
    query, key, value = (_fold(x, heads, size) for x in (query, key, pad(value, (0, 1), value=1.0)))
    decay = None if log_decay is None else chunk_decay(_fold(log_decay.unsqueeze(-1), heads, size).squeeze(-1))
    written = value if decay is None else (value * decay.until_end).to(value.dtype)
    return _Span(query, key, value, written, decay, _causal_(query @ key.mT, decay))


def _add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3))
    return total


def _read_in_place(span: _Span, state: Tensor) -> tuple[Tensor, Tensor]:
    """What each chunk's queries read from the state that enters it, and the last state."""
    state = state.clone(memory_format=torch.contiguous_format)
    read = state.new_empty(*span.query.shape[:-1], state.shape[-1])
    for chunk in range(len(read)):
        torch.matmul(span.query[chunk], state, out=read[chunk])
        if span.decay is not None:
            state.mul_(span.decay.whole[chunk])
        _add_matmul_(state, span.key[chunk].mT, span.written[chunk])
    return read, state


def _scan_span(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, state: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    span = _prepare(query, key, value, log_decay, size)
    large = query.device.type == "cpu" and state.shape[-2] * state.shape[-1] >= LARGE_STATE
    if large and query.dtype == state.dtype and not torch.compiler.is_compiling():
        read, final = _read_in_place(span, state)
    else:
        entering, final = _carry(state, span.key, span.written, span.decay)
        read = span.query @ entering.to(query.dtype)
    if span.decay is not None:
        _scale_rows_(read, span.decay.since_start)
    return _unfold(_add_matmul_(read, span.scores, span.value), size), final


class _ScanSpan(torch.autograd.Function):
    """Keeps only its inputs for backward, where scores and per-chunk states are made again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None, state: Tensor, size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(query, key, value, log_decay, state)
        ctx.size = size
        read, final = _scan_span(query, key, value, log_decay, state, size)
        return read[..., :-1].to(state.dtype), read[..., -1].to(state.dtype, copy=True), final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_numerator: Tensor, grad_mass: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, log_decay, state = ctx.saved_tensors
        size, dtype = ctx.size, query.dtype
        with no_autocast(query):
            span = _prepare(query, key, value, log_decay, size)
            decay = span.decay
            entering, _ = _carry(state, span.key, span.written, decay)
            grad_read = torch.cat([grad_numerator, grad_mass.unsqueeze(-1)], dim=-1).to(dtype)
            grad_read = _fold(grad_read, key.shape[1], size)
            grad_scores = _causal_(grad_read @ span.value.mT, decay)
            grad_value = span.scores.mT @ grad_read
            if decay is not None:
                _scale_rows_(grad_read, decay.since_start)
            grad_leaving, grad_state = _carry(grad_final, span.query, grad_read, decay, reverse=True)
            leaving = grad_leaving.to(dtype)
            grad_query = _add_matmul_(grad_read @ entering.to(dtype).mT, grad_scores, span.key)
            grad_key = _add_matmul_(span.written @ leaving.mT, grad_scores.mT, span.query)
            grad_log_decay = None
            if decay is None:
                _add_matmul_(grad_value, span.key, leaving)
            else:
                grad_written = span.key @ leaving
                if ctx.needs_input_grad[3]:
                    passing = (entering * grad_leaving).sum(dim=(-2, -1)).unsqueeze(-1) * decay.whole.squeeze(-1)
                    grad_log_decay = _decay_gradient(span, grad_query, grad_value, grad_written, passing)
                    grad_log_decay = _unfold(grad_log_decay.unsqueeze(-1), size).squeeze(-1)
                grad_value.addcmul_(grad_written, decay.until_end)
        grad_query, grad_key, grad_value = (_unfold(x, size) for x in (grad_query, grad_key, grad_value[..., :-1]))
        return grad_query, grad_key, grad_value, grad_log_decay, grad_state, None


def _decay_gradient(
    span: _Span, grad_query: Tensor, grad_near: Tensor, grad_written: Tensor, passing: Tensor
) -> Tensor:
    """Token t's log-decay scales whatever is written before t and read from t on, so its gradient sums those terms.

    `passing` is the term of the state that crosses the whole chunk.
    """
    dtype = passing.dtype
    size = span.key.shape[3]
    reads = (span.query * grad_query).sum(dim=-1, dtype=dtype).unflatten(3, (-1, size)).sum(dim=3)
    near_writes = (span.value * grad_near).sum(dim=-1, dtype=dtype)
    far_writes = (span.written * grad_written).sum(dim=-1, dtype=dtype)
    return (reads - near_writes).flip(-1).cumsum(-1).flip(-1) + far_writes.cumsum(-1) - far_writes + passing


def parallel_scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, state: Tensor, size: int = 64
) -> tuple[Tensor, Tensor, Tensor]:
    """`causal_scan` with no loop, for a small state or an export: a chunk's state sums all earlier writes."""
    (heads, length), exporting = key.shape[1:3], torch.compiler.is_exporting()

    def chunks(x: Tensor) -> Tensor:
        """[B, H·G, T, W] -> [B, H, N, G, C, W]"""
        if exporting:  # it would take a count of chunks that may be 1 for a constant, so there are two at least
            chunk, place = (torch.arange(n, device=x.device) for n in (length // size + 2, size))
            x = pad(x, (0, 0, 0, 1))[:, :, (chunk.unsqueeze(1) * size + place).clamp_max(length)]
        else:
            x = (pad(x, (0, 0, 0, -length % size)) if length % size else x).unflatten(2, (-1, size))
        return x.unflatten(1, (heads, -1)).transpose(2, 3)

    with no_autocast(key):
        query, key, value = (chunks(x).flatten(3, 4) for x in (query, key, pad(value, (0, 1), value=1.0)))
        log_decay = chunks(log_decay.unsqueeze(-1)).flatten(3)
        decay, across = chunk_decay(log_decay), chunk_decay(pad(log_decay.sum(dim=-1), (1, 0))).pairs
        writes = torch.cat([state.unsqueeze(2), (key * decay.until_end).to(key.dtype).mT @ value], dim=2)
        states = (across @ writes.flatten(3)).view_as(writes)
        scores = _scale_rows_(query @ key.mT, decay.pairs)
        read = _scale_rows_(query @ states[:, :, :-1].to(key.dtype), decay.since_start).add_(scores @ value)
    read, token = read.unflatten(3, (-1, size)).transpose(2, 3), torch.arange(length, device=key.device)
    read = read[:, :, :, token // size, token % size] if exporting else read.flatten(3, 4)[:, :, :, :length]
    read = read.flatten(1, 2).to(state.dtype)
    return read[..., :-1], read[..., -1], states[:, :, -1].clone()


def first_state(key: Tensor, value: Tensor, state: Tensor | None, *, mass: bool) -> Tensor:
    """The given state in the dtype of states, or zeros: a column for each of the value's, and one for a mass."""
    if state is None:
        return key.new_zeros(*key.shape[:2], key.shape[-1], value.shape[-1] + mass, dtype=state_dtype(value))
    return cast(state, state_dtype(value))


def causal_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    log_decay: Tensor | None = None,
    starts: Tensor | None = None,
    state: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor, Tensor]:
    """Read, at every token, the state that includes it.

    Args:
        query: [B, Hq, T, F]. Head h reads key/value head h // G.
        key: [B, H, T, F]. A padded token has a zero key, a zero log-decay and any finite value.
        value: [B, H, T, V].
        log_decay: [B, H, T], at most 0.
        starts: bool [B, T], true where a document begins.
        state: [B, H, F, V + 1] from an earlier call. It is not modified.
        chunk_size: tokens that attend to each other directly.

    Returns:
        The numerator [B, Hq, T, V], the mass [B, Hq, T] and the final state, all in fp32 (fp64 for fp64 input).
    """
    batch, heads, length, width = key.shape
    if query.shape[1] % heads or chunk_size < 1:
        raise ValueError(
            f"Need query heads ({query.shape[1]}) in a multiple of the key heads ({heads}) "
            f"and a positive chunk_size ({chunk_size})."
        )
    state = first_state(key, value, state, mass=True)
    if length == 0:
        return state.new_zeros(*query.shape[:3], value.shape[-1]), state.new_zeros(query.shape[:3]), state
    log_decay = merge_starts(log_decay, starts, key)
    key = key.view_as(key) if key is query else key  # torch.compile refuses one tensor twice in an autograd function
    dtype = matmul_dtype(value)
    if torch.compiler.is_exporting():
        log_decay = state.new_zeros(key.shape[:3]) if log_decay is None else log_decay
        return parallel_scan(query.to(dtype), key.to(dtype), value.to(dtype), log_decay, state, chunk_size)
    per_token = batch * width * max(query.shape[1], heads * value.shape[-1] // chunk_size)
    sizes = span_sizes(length, span_length(key, per_token, 4 * chunk_size), chunk_size)
    pieces = [
        [x] * len(sizes) if x is None or len(sizes) == 1 else x.split(sizes, dim=2)
        for x in (query.to(dtype), key.to(dtype), value.to(dtype), log_decay)
    ]
    numerators, masses = [], []
    with no_autocast(key):
        for size, *inputs in zip(sizes, *pieces, strict=True):
            numerator, mass, state = _ScanSpan.apply(*inputs, state, min(size, chunk_size))
            numerators.append(numerator)
            masses.append(mass)
    if len(sizes) == 1:
        return numerators[0], masses[0], state
    return torch.cat(numerators, dim=2), torch.cat(masses, dim=2), state
