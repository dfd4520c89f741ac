"""The benchmark's instruments: one checked run of each workload, then interleaved timings."""

import contextlib
import math
import os
import platform
import re
import time
import weakref
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...ops.triton import SWITCH

TASKS = {"train": "forward + backward", "prefill": "prefill", "decode": "decode"}
BASELINE = "SDPA"
# A model's decoding is timed over this many tokens at once, since not every step does the same work.
DECODED = 32
# A turn repeats a short call, so that it is not timed only with the cold caches that the previous rival left.
TURN_SECONDS, TURN_CALLS = 0.1, 16
# The position of the left matrix among each operation's arguments. The right one follows it.
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


class Workload(NamedTuple):
    """One rival doing one task at one length."""

    forward: Callable[[], Tensor]  # does the work, any number of times
    check: Callable[[Tensor], float]  # the relative error of its result, after `backward` if there is one
    backward: Callable[[Tensor], None] | None = None  # takes that result, and drops the weights' gradients afterwards
    cache_bytes: Callable[[], int] | None = None  # of the cache that the last `forward` left
    flops: int | None = None  # given by a workload that is warm already, which spares it a metered run
    seconds: Callable[[], float] | None = None  # of the part of the last `forward` that counts, if not all does


class Rival(NamedTuple):
    """One way to do a case's work."""

    name: str
    prepare: Callable[[str, int, int], Workload]  # takes a task, a length and a batch size
    quadratic: bool = False  # whether its cost per token grows with the length
    triton: bool = False  # whether it runs with our Triton kernels switched on
    floor_of: str | None = None  # an earlier rival with the same matmuls, if this one hides them inside kernels
    tasks: Sequence[str] = tuple(TASKS)
    compiled: bool = False  # whether its first run compiles it


class Entry(NamedTuple):
    """A workload, and the seconds that each timed call took."""

    rival: Rival
    workload: Workload
    seconds: list[float]


class Meter(TorchDispatchMode):
    """Counts the FLOPs of matmuls and `attention`, and the peak bytes of the tensors that are made under it."""

    def __init__(self, attention: bool = True) -> None:
        super().__init__()
        self.attention = attention
        self.flops = self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.flops += _flops(func, args, kwargs, self.attention)
        if not func.is_view:
            known = {storage.data_ptr() for storage in _storages((args, kwargs))}
            for storage in _storages(result):
                if storage.data_ptr() not in known:
                    self.live_bytes += storage.nbytes()
                    weakref.finalize(storage, self._release, storage.nbytes())
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _release(self, size: int) -> None:
        self.live_bytes -= size


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _flops(func: Any, args: Any, kwargs: dict[str, Any], attention: bool) -> int:
    name = func.overloadpacket.__name__.rstrip("_")
    if name in _MATMULS:
        left, right = args[_MATMULS[name] :][:2]
        return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    if attention and name.startswith("_scaled_dot_product") and "backward" not in name:
        query, key, value = args[:3]
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        return pairs * (query.shape[-1] + value.shape[-1]) * (1 if named.get("is_causal") else 2)
    return 0


def triton_switch(on: bool) -> Any:
    """A context with our Triton kernels on or off, whatever the environment says."""
    return mock.patch.dict(os.environ, {SWITCH: str(int(on))})


def relative_error(got: Tensor, want: Tensor) -> float:
    """|got − want| / |want|, and infinity if either is not finite."""
    error = ((got.detach().float() - want.detach().float()).norm() / want.detach().float().norm()).item()
    return error if math.isfinite(error) else math.inf


def first_run(entry: Entry, device: torch.device, peak_memory: bool = False) -> dict[str, float]:
    """Run a workload once. Returns its "error" and "flops", and whatever else applies to it.

    This is the entry's first timed call, unless it is metered or compiles, as any first call on a GPU may.
    Backward counts as twice forward, so that making something again earns no credit. Peak bytes are those beyond the
    weights, the inputs and any cache that was filled before.
    """
    rival, workload, on_gpu = entry.rival, entry.workload, device.type == "cuda"
    metered = workload.flops is None or (peak_memory and not on_gpu and not rival.compiled)
    meter, found = Meter(), dict[str, float]()

    def forward() -> Tensor:
        result = workload.forward()
        found["flops"] = meter.flops * (3 if workload.backward else 1) if workload.flops is None else workload.flops
        return result

    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    graphs = _graphs_so_far()
    before, start = torch.cuda.memory_allocated(device) if on_gpu else 0, clock(device)
    with triton_switch(rival.triton):
        with meter if metered else contextlib.nullcontext():
            result, seconds = _call(workload._replace(forward=forward), device)
        if rival.compiled:
            found["compile_seconds"] = clock(device) - start
            found["graphs"] = _graphs_so_far() - graphs
        elif on_gpu or metered:
            found["peak_bytes"] = torch.cuda.max_memory_allocated(device) - before if on_gpu else meter.peak_bytes
        else:
            entry.seconds.append(seconds)
        if workload.cache_bytes is not None:
            found["cache_bytes"] = workload.cache_bytes()
        return found | {"error": workload.check(result)}


def _graphs_so_far() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _call(workload: Workload, device: torch.device) -> tuple[Tensor, float]:
    """The result and the seconds of one call."""
    with torch.set_grad_enabled(workload.backward is not None):
        start = clock(device)
        result = workload.forward()
        if workload.backward is not None:
            workload.backward(result)
        return result, clock(device) - start if workload.seconds is None else workload.seconds()


def _take_turn(entry: Entry, device: torch.device) -> None:
    turn = list[float]()
    with triton_switch(entry.rival.triton):
        while len(turn) < TURN_CALLS and sum(turn) < TURN_SECONDS:
            turn.append(_call(entry.workload, device)[1])
    entry.seconds.extend(turn)


def interleave(groups: Sequence[Sequence[Entry]], rounds: int, seconds: float, device: torch.device) -> None:
    """In each round every entry takes a turn. Once a group has been timed for `seconds`, only its untimed ones do."""
    for index in range(rounds):
        for group in groups:
            in_time = sum(sum(entry.seconds) for entry in group) < seconds
            for entry in reversed(group) if index % 2 else group:
                if in_time or not entry.seconds:
                    _take_turn(entry, device)


def matmul_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """FLOPs a second in the fastest product of two square matrices, by any of torch's routes that keeps the dtype."""
    left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
    routes = [lambda: torch.mm(left, right, out=product), lambda: linear(left, right)]
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # The two above send only narrower dtypes to oneDNN. They give fp32 to MKL, which is far slower on AMD.
        routes.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    if device.type == "cpu" and dtype != torch.float32:  # a processor may only emulate half precision
        routes.append(lambda: linear(left.float(), right.float()).to(dtype))
    calls = [Workload(route, lambda _: 0.0) for route in routes]
    return 2 * size**3 / min(_call(call, device)[1] for _ in range(4) for call in calls)


def describe_machine(device: torch.device) -> dict[str, Any]:
    """The hardware and the versions that a timing depends on."""
    packages = ["torch", "transformers", *(("triton", "fla-core") if device.type == "cuda" else ())]
    versions = {name: found.version for name in packages for found in list(metadata.distributions(name=name))[:1]}
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **versions},
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
    return named[1].strip() if named else platform.processor() or platform.machine()
