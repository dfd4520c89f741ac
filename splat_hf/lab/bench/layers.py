"""The rivals of the layer benchmarks, and the direct formulas that check them.

Each formula gives the outputs of a few chosen tokens, so that it is cheap enough for the length that is timed.

Shapes: B batch, T tokens, W hidden size, R chosen tokens.
"""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad, scaled_dot_product_attention
from transformers import DynamicCache

from ...modeling.native.bidirectional import SplatAttention
from ...modeling.native.causal import MASS_FLOOR, CausalSplatAttention
from ...ops.address_oracle import naive_oriented_code
from ...ops.codes import concatenated_code
from ...ops.codes_oracle import naive_signed_code
from ...ops.mass import divide_by_mass
from ...ops.position import rotary_frequencies, rotate
from .measure import BASELINE, Rival, Workload, relative_error

HEAD_DIM = 64
CHECKED_TOKENS = 16
# A layer in fp32, x [B, T, W] and the chosen tokens [R], to their outputs [B, R, W].
Formula = Callable[[Any, Tensor, Tensor], Tensor]


class SoftmaxAttention(nn.Module):
    """Four projections around SDPA, with no position signal."""

    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def project(self, x: Tensor) -> Tensor:
        """Queries, keys and values, [3, B, heads, T, HEAD_DIM]."""
        return self.qkv_proj(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)

    def merge(self, heads: Tensor) -> Tensor:
        return self.o_proj(heads.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x)
        return self.merge(scaled_dot_product_attention(query, key, value, is_causal=self.causal))


class FlaSplatAttention(nn.Module):
    """A causal block's own weights and PyTorch address, around fla-core's chunked linear attention."""

    def __init__(self, block: CausalSplatAttention) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        from fla.ops.linear_attn import chunk_linear_attn

        block, width = self.block, x.shape[-1]
        query, key = (
            concatenated_code(frame(x), block.anchors, block.options.temperature).unsqueeze(2)
            for frame in (block.q_proj, block.k_proj)
        )
        # A column of ones reads the mass. Sixteen of them keep the rows aligned.
        value = pad(x, (0, 16), value=1.0).to(query.dtype).unsqueeze(2)
        read = chunk_linear_attn(query, key, value, scale=1.0, normalize=False)[0].squeeze(2)
        return block._projection(x)(divide_by_mass(read[..., :width], read[..., width], MASS_FLOOR).to(x.dtype))


def _is_future(chosen: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=chosen.device) > chosen.unsqueeze(1)


def softmax_formula(layer: SoftmaxAttention, x: Tensor, chosen: Tensor) -> Tensor:
    query, key, value = layer.project(x)
    scores = query[:, :, chosen] @ key.mT * HEAD_DIM**-0.5
    if layer.causal:
        scores = scores.masked_fill(_is_future(chosen, x.shape[1]), -torch.inf)
    return layer.merge(scores.softmax(dim=-1) @ value)


def causal_formula(layer: CausalSplatAttention, x: Tensor, chosen: Tensor) -> Tensor:
    def code(addresses: Tensor) -> Tensor:
        addresses = addresses.unflatten(-1, (layer.options.num_codebooks, -1)).transpose(1, 2)
        return naive_oriented_code(addresses, layer.anchors, layer.options.temperature)

    weights = (code(layer.q_proj(x[:, chosen])) @ code(layer.k_proj(x)).mT).sum(dim=1)
    weights = weights.masked_fill(_is_future(chosen, x.shape[1]), 0.0)
    return layer.o_proj(layer.v_proj(weights @ x / weights.sum(dim=-1, keepdim=True)))


def bidirectional_formula(layer: Any, x: Tensor, chosen: Tensor) -> Tensor:
    frequencies = rotary_frequencies(x.shape[-1], layer.options.rope_theta, x.device, x.dtype)
    address = rotate(layer.address_proj(x), torch.arange(x.shape[1], device=x.device).unsqueeze(1) * frequencies)
    cosines = torch.einsum("btw,mkw->btkm", normalize(address, dim=-1), normalize(layer.anchors, dim=-1))
    code = naive_signed_code(cosines / layer.options.temperature, layer.options.temperature).flatten(2)
    weights = code[:, chosen] @ code.mT
    mass = code[:, chosen].abs() @ code.abs().sum(dim=1).unsqueeze(-1)
    values = layer.v_proj(weights @ x) + weights.sum(dim=-1, keepdim=True) * layer.value_bias
    return layer.o_proj(values / mass) + layer.output_bias


def _fp32(module: nn.Module) -> Any:
    """The weights that a rival runs on, for its formula."""
    return copy.deepcopy(getattr(module, "block", module)).float()


def _whole(module: nn.Module, formula: Formula, x: Tensor, train: bool) -> Workload:
    """Forward, or forward and backward. Only the chosen tokens send a gradient back, which costs the same."""
    chosen = torch.linspace(0, x.shape[1] - 1, CHECKED_TOKENS, device=x.device).long().unique()
    x.requires_grad_(train)
    grad_output = torch.zeros_like(x).index_copy(1, chosen, torch.randn_like(x[:, chosen])) if train else None

    def backward(output: Tensor) -> None:
        output.backward(grad_output)
        module.zero_grad()

    def forward() -> Tensor:
        x.grad = None
        if not train and isinstance(module, CausalSplatAttention):
            return module(x, cache=DynamicCache())
        return module(x)

    def check(output: Tensor) -> float:
        plain = x.detach().float().requires_grad_(train)
        with torch.set_grad_enabled(train):
            expected = formula(_fp32(module), plain, chosen)
        errors = [relative_error(output[:, chosen], expected)]
        if grad_output is not None:
            assert x.grad is not None
            (gradient,) = torch.autograd.grad(expected, plain, grad_output[:, chosen].float())
            errors.append(relative_error(x.grad, gradient))
        return max(errors)

    return Workload(forward, check, backward if train else None)


@torch.no_grad()
def _decode(module: nn.Module, formula: Formula, x: Tensor) -> Workload:
    """The last token of x, after the others. SDPA writes it into a cache that was allocated beforehand."""
    token = x[:, -1:].contiguous()
    if isinstance(module, SoftmaxAttention):
        memory = pad(module.project(x[:, :-1])[1:], (0, 0, 0, 1)).contiguous()

        def forward() -> Tensor:
            projected = module.project(token)
            memory[:, :, :, -1:] = projected[1:]
            return module.merge(scaled_dot_product_attention(projected[0], *memory))
    else:
        cache = DynamicCache()
        module(x[:, :-1], cache=cache)

        def forward() -> Tensor:
            return module(token, cache=cache)

    @torch.no_grad()
    def check(output: Tensor) -> float:
        last = torch.tensor([x.shape[1] - 1], device=x.device)
        return relative_error(output, formula(_fp32(module), x.float(), last))

    return Workload(forward, check)


def layer_rivals(causal: bool, width: int, device: torch.device, dtype: torch.dtype, accelerated: bool) -> list[Rival]:
    """SDPA and one splat block with its default options. `accelerated` adds our Triton path and fla-core."""

    def prepare(module: nn.Module, formula: Formula, task: str, length: int, batch: int) -> Workload:
        generator = torch.Generator(device).manual_seed(length)
        x = torch.randn(batch, length + (task == "decode"), width, generator=generator, device=device, dtype=dtype)
        return _decode(module, formula, x) if task == "decode" else _whole(module, formula, x, task == "train")

    def rival(name: str, module: nn.Module, formula: Formula, **traits: Any) -> Rival:
        return Rival(name, functools.partial(prepare, module.to(device, dtype).eval(), formula), **traits)

    torch.manual_seed(0)
    rivals = [rival(BASELINE, SoftmaxAttention(width, causal), softmax_formula, quadratic=True)]
    if not causal:
        return [*rivals, rival("splat", SplatAttention(width), bidirectional_formula)]
    block = CausalSplatAttention(width)
    rivals.append(rival("splat", block, causal_formula))
    if accelerated and importlib.util.find_spec("triton"):
        rivals.append(rival("splat, Triton", block, causal_formula, triton=True, floor_of="splat"))
    if accelerated and importlib.util.find_spec("fla"):
        rivals.append(
            rival("fla-core", FlaSplatAttention(block), causal_formula, floor_of="splat", tasks=("train", "prefill"))
        )
    return rivals
