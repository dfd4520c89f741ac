"""Fake CUDA tensors that keep their values.

While a `SimulatedGpu` is entered, a tensor that is sent to "cuda" stays on the CPU, but its storage is marked and it
says that it is on CUDA. So Python takes its CUDA branches, and the results can be compared. Mixing devices is an error,
as it would be. Launches, waits and bytes are counted; time is not. A model that is too large for the CPU can be built
on the meta device and adopted.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .flash import KERNELS

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}  # of a marked tensor
# These launch nothing, though torch does not call them views.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "detach_", "set_"}
# These make the host wait, for a value or for the size of their result.
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "view_as", "expand_as", "backward", "grad"}
MAY_MIX |= {"_has_compatible_shallow_copy_type", "_parse_to"}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_marked(tensor: Tensor) -> bool:
    return hasattr(_storage(tensor), "is_on_simulated_gpu")


class SimulatedGpu:
    """
    Attributes:
        launches: by name, the operators that ran on the device. Views and allocations are free, and attention is one.
        waits: by name, the calls for which the host would have waited for the device.
        live_bytes, peak_bytes: of the tensors that were made on the device.
    """

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.is_device_call = False  # whether the innermost call from Python makes its results on the device
        self.is_counting = True
        self.contexts = ExitStack()

    def __enter__(self) -> Self:
        calls = _Calls(self)
        run_backward = torch.autograd._engine_run_backward

        def run_backward_with_calls(*args: Any, **kwargs: Any) -> Any:
            with calls:  # torch leaves a mode while it handles a call, and backward may run Python
                return run_backward(*args, **kwargs)

        self.contexts.enter_context(mock.patch("torch.autograd._engine_run_backward", run_backward_with_calls))
        self.contexts.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
        self.contexts.enter_context(mock.patch("torch.backends.cuda.is_flash_attention_available", return_value=True))
        self.contexts.enter_context(calls)
        self.contexts.enter_context(_Operators(self))
        return self

    def __exit__(self, *error: Any) -> None:
        self.contexts.close()

    def adopt(self, model: nn.Module) -> None:
        """Count a model on the meta device as being on this one."""
        for tensor in (*model.parameters(), *model.buffers()):
            self.mark(tensor)

    def mark(self, tensor: Tensor) -> None:
        if is_marked(tensor):
            return
        storage = _storage(tensor)
        storage.is_on_simulated_gpu = True
        self.live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size: int) -> None:
        self.live_bytes -= size


class _Calls(TorchFunctionMode):
    """Sees what Python asks for, and decides on which side each result lies."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else ""
        if attribute in ANSWERS and is_marked(args[0]):
            return ANSWERS[attribute]
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._make(func, args, kwargs)
        tensors = _tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))  # the rest is what was copied so far
        on_device = any(is_marked(x) for x in tensors)
        if on_device:
            self._check(name, tensors)
        if name == "scaled_dot_product_attention" and on_device:
            return self._attend(func, args, kwargs)
        return self._run(on_device, func, *args, **kwargs)

    def _run(self, on_device: bool, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self.gpu.is_device_call
        self.gpu.is_device_call = on_device
        try:
            return func(*args, **kwargs)
        finally:
            self.gpu.is_device_call = outer

    def _check(self, name: str, tensors: list[Tensor]) -> None:
        """For a call in which some tensor is on the device."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name == "tolist":
            self.gpu.waits[name] += 1
        if all(is_marked(x) or x.ndim == 0 for x in tensors):
            return
        if name not in MAY_MIX or (name in ("__getitem__", "__setitem__") and not is_marked(tensors[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
        if name in ("copy_", "__getitem__", "__setitem__"):
            self.gpu.waits[f"{name} across devices"] += 1

    def _move(self, name: str, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        given = {key: value for key, value in kwargs.items() if key not in options}
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(args if name == "to" else [name]), **given)
        if args and isinstance(args[0], Tensor) and is_marked(args[0]):
            device = CUDA
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        on_device = is_marked(tensor) if device is None else device.type == "cuda"
        if on_device != is_marked(tensor):
            options["copy"] = True
            if tensor.numel() and not (on_device and non_blocking):
                self.gpu.waits["blocking upload" if on_device else "download"] += 1
        return self._run(on_device, tensor.to, dtype or tensor.dtype, **options)

    def _make(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that names its device."""
        options = {key: value for key, value in kwargs.items() if key != "device"}
        if func in (torch.tensor, torch.as_tensor):
            return self._move("to", self._run(False, func, *args, **options), (kwargs["device"],), {})
        if torch.device(kwargs["device"]).type != "cuda":
            return self._run(False, func, *args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'.")
        return self._run(True, func, *args, **options)

    def _attend(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self.gpu.launches["scaled_dot_product_attention"] += 1
        self.gpu.is_counting = False
        try:
            if args[0].is_meta:
                return self._run(True, torch.empty_like, args[0])
            return self._run(True, func, *args, **kwargs)
        finally:
            self.gpu.is_counting = True


class _Operators(TorchDispatchMode):
    """Sees the operators that would be launched, marks what they make, and stands in for CUDA's own."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.gpu.is_device_call:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = _tensors((args, kwargs))
            result = _operate(func, args, kwargs, inputs)
            known = {id(_storage(x)) for x in inputs}
            for tensor in _tensors(result):
                if id(_storage(tensor)) not in known:
                    self.gpu.mark(tensor)
            self._count(func, args, result)
        return result

    def _count(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        name = func.overloadpacket.__name__
        by_mask = name == "index" and any(x.dtype == torch.bool for x in _tensors(args[1]))
        if (name in READS or by_mask) and is_marked(args[0]):
            self.gpu.waits[name] += 1
        has_work = any(x.numel() for x in _tensors(result))
        if self.gpu.is_counting and has_work and not func.is_view and name not in FREE:
            self.gpu.launches[name] += 1


def _operate(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    """What meets a tensor with no values has none either."""
    if any(x.is_meta for x in inputs):
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta") if x.ndim else x, (args, kwargs))
        kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
    if func.overloadpacket not in KERNELS:
        return func(*args, **kwargs)
    names = (argument.name for argument in func._schema.arguments)
    return KERNELS[func.overloadpacket](dict(zip(names, args, strict=False)) | kwargs)
