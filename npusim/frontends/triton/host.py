"""A script's side of a launch: its imports, its torch tensors on the device `npu`, and their memory."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np

from npusim.errors import error

from . import modules
from .language.memory import RUBBISH
from .language.types import PUBLIC_TYPES, ElementType

_LIBRARIES = ("torch", "triton", "npusim", "functorch", "importlib")
"""Their own imports get the real Triton."""
_TYPES = PUBLIC_TYPES | {
    "bool": PUBLIC_TYPES["int1"],
    "float8_e4m3fn": PUBLIC_TYPES["float8e4nv"],
    "float8_e5m2": PUBLIC_TYPES["float8e5"],
}
_LEAVE_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_ADDRESSED: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The storages whose address the script has asked for, and may pass in a table."""


class HostTensor(NamedTuple):
    """A tensor of the script's, as `length` bytes from `offset` in the `memory` of its whole storage."""

    memory: np.ndarray
    dtype: ElementType
    shape: tuple[int, ...]
    offset: int
    length: int | None

    @property
    def address(self) -> int:
        return self.memory.ctypes.data


def as_host_tensor(value: Any) -> HostTensor | None:
    """A torch tensor or a NumPy array. For anything else, None."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        size, strides = value.element_size(), [stride * value.element_size() for stride in value.stride()]
        memory = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        offset = value.storage_offset() * size
    elif isinstance(value, np.ndarray):
        owner = value
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        size, strides, memory = value.itemsize, list(value.strides), owner.reshape(-1, order="A").view(np.uint8)
        offset = value.ctypes.data - owner.ctypes.data
        if not (owner.flags.forc and min(strides, default=0) >= 0):
            raise error("input", "a kernel cannot take an array whose strides are negative, or that NumPy does not own")
    elif hasattr(value, "data_ptr") and hasattr(value, "dtype"):  # which is all that Triton asks of a tensor
        address = value.data_ptr()
        if (whole := next(_holding(np.int64(address)), None)) is None:
            raise error("input", f"this {type(value).__name__} points into no torch tensor")
        return HostTensor(whole.memory, _element_type(value.dtype), (), address - whole.address, None)
    else:
        return None
    shape = tuple(value.shape)
    length = size + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return HostTensor(memory, _element_type(value.dtype), shape, offset, length * all(shape))


def _element_type(given: Any) -> ElementType:
    dtype = given if isinstance(given, ElementType) else _TYPES.get(str(given).removeprefix("torch."))
    if dtype is None or dtype.stored is None:
        raise error("unsupported", f"the chip has no {given}")
    return dtype


def pointed_to(table: HostTensor) -> Iterator[HostTensor]:
    """The tensors whose addresses an argument holds."""
    if table.dtype.itemsize == 8 and table.length:
        yield from _holding(table.memory[table.offset : table.offset + table.length].view(np.int64))


def _holding(addresses: Any) -> Iterator[HostTensor]:
    for start, storage in list(_ADDRESSED.items()):
        if ((addresses >= start) & (addresses < start + storage.nbytes())).any():
            torch = sys.modules["torch"]
            yield from filter(None, [as_host_tensor(torch.empty(0, dtype=torch.uint8).set_(storage))])


class _DeviceName(str):
    """What a tensor on the simulated chip gives as its `device`. torch takes it as a string."""

    type, index = "npu", 0  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return str(other).partition(":")[0] == "npu"

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


_DEVICE = _DeviceName("npu:0")


def _names_device(value: Any) -> bool:
    return isinstance(value, str) and value.partition(":")[0] in ("npu", "cuda")


def _add_device(torch: Any, stack: ExitStack) -> None:
    """Tensors stay on the CPU. Those meant for the chip have their storage marked, so that moving one copies it."""

    def on_chip(value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return is_tensor and getattr(value.untyped_storage(), "on_npu", False)

    def marked(result: Any, value: bool = True) -> Any:
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.layout is torch.strided:
                each.untyped_storage().on_npu = value
        return result

    default: list[Any] = [None]
    named = set[str]()  # a script that is written for a GPU asks whether its tensors are there
    constructors = import_module("torch.utils._device")._device_constructors()

    def set_default_device(device: Any) -> None:
        default[0] = device

    class Device(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
            named.update(x.partition(":")[0] for x in (name, *args, kwargs.get("device")) if _names_device(x))
            if func is torch.device:
                return _DEVICE if any(map(_names_device, (*args, *kwargs.values()))) else func(*args, **kwargs)
            if name == "_parse_to" and any(map(_names_device, (*args, *kwargs.values()))):  # of a Module's `to`
                return _DEVICE, *_on_cpu(func)(*args, **kwargs)[1:]
            if name == "cuda":
                name, func, args, kwargs = "to", torch.Tensor.to, (args[0], "npu"), {}
            if name == "__get__":
                if func.__self__ is torch._C.TensorBase.is_cuda and _importer(sys._getframe(1).f_globals) != "torch":
                    return "cuda" in named and on_chip(args[0])
                asks = func.__self__ is torch._C.TensorBase.device and on_chip(args[0])
                return _DEVICE if asks and _importer(sys._getframe(1).f_globals) != "torch" else func(*args)
            if name == "data_ptr":
                _ADDRESSED[args[0].untyped_storage().data_ptr()] = args[0].untyped_storage()
            if name == "pin_memory":
                return args[0]
            kwargs.pop("pin_memory", None)
            target = kwargs.get("device")
            if target is None and default[0] and func in constructors:
                target = default[0]
            if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
                target, args = args[1], (args[0], "cpu" if _names_device(args[1]) else args[1], *args[2:])
            elif _names_device(target):
                kwargs["device"] = "cpu"
            operands = [x for each in args for x in (each if isinstance(each, list | tuple) else [each])]
            was_there = any(map(on_chip, operands))
            is_there = _names_device(target) if target is not None or name == "cpu" else was_there
            if name == "histc" and was_there and not args[0].is_floating_point():  # which the CPU lacks
                return marked(func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype))
            result = func(*args, **kwargs)
            if is_there and name in _LEAVE_UNWRITTEN and result.element_size() > 1 and "out" not in kwargs:
                torch.empty(0, dtype=torch.int16).set_(result.untyped_storage()).fill_(RUBBISH)
            if name in ("to", "cpu") and result is args[0]:
                result = result if is_there == on_chip(result) else result.clone()
            return marked(result) if is_there and not (name.endswith("_") and name[0] != "_") else result

    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> Any:
            return cls.__base__()  # type: ignore[misc]

    extras: dict[str, Any] = {"npu": lambda self, *args, **named: self.to("npu"), "is_npu": property(on_chip)}
    stack.enter_context(patch.multiple(torch.Tensor, create=True, **extras))
    stack.enter_context(patch.object(torch.nn.Module, "npu", extras["npu"], create=True))
    stack.enter_context(patch.multiple(torch, create=True, npu=modules.NPU, set_default_device=set_default_device))
    stack.enter_context(patch.object(torch, "Generator", Generator))
    for owner, name in ((torch, "get_autocast_dtype"), (torch, "is_autocast_enabled"), (torch.autocast, "__init__")):
        stack.enter_context(patch.object(owner, name, _on_cpu(getattr(owner, name))))
    queries = ("synchronize", "current_device", "get_device_name", "get_device_properties", "device")
    stack.enter_context(patch.multiple(torch.cuda, **{name: getattr(modules.NPU, name) for name in queries}))
    backward = torch.autograd.function.BackwardCFunction
    stack.enter_context(patch.object(backward, "apply", _within(Device, backward.apply)))
    stack.enter_context(Device())


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def renamed(*args: Any, **named: Any) -> Any:
        named = {name: "cpu" if _names_device(x) else x for name, x in named.items()}
        return function(*("cpu" if _names_device(x) else x for x in args), **named)

    return renamed


def _within(mode: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch leaves a mode while it handles a call, such as the `backward` that then runs a user's function."""

    def entered(*args: Any) -> Any:
        with mode():
            return function(*args)

    return entered


def _take_over_launches(real_jit: Any, stack: ExitStack) -> None:
    launch = patch.object(real_jit.KernelInterface, "__getitem__", lambda kernel, grid: modules.adopt(kernel)[grid])
    stack.enter_context(launch)


def _importer(globals: Any) -> str:
    return str((globals or {}).get("__name__")).partition(".")[0]


@contextmanager
def stand_ins() -> Iterator[None]:
    """Within this, a user's imports of Triton get ours. `sys.modules` keeps the real one, for torch and for later."""
    real_import, served = builtins.__import__, set[str]()
    patches: dict[str, Callable[[Any, ExitStack], None]] = {
        "torch": _add_device,
        "triton.runtime.jit": _take_over_launches,
    }
    before, stack = set(sys.modules), ExitStack()

    def patch_what_is_loaded() -> None:
        for name in patches.keys() & sys.modules.keys():
            patches.pop(name)(sys.modules[name], stack)

    def our_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = _importer(globals)
        if level or globals is None or (importer in _LIBRARIES and importer != "npusim"):
            return real_import(name, globals, locals, fromlist, level)
        if importer != "npusim" and (modules.is_replaced(name) or modules.is_offered(name)):
            served.add(globals.get("__name__"))
            return modules.imported(name, fromlist)
        module = real_import(name, globals, locals, fromlist, level)
        if name.partition(".")[0] in ("torch", "triton") and not _is_loading(name):
            patch_what_is_loaded()
        return module

    def by_name(real: Callable[..., Any], answer: Callable[[Any], Any]) -> Callable[..., Any]:
        """Libraries choose their backend by looking for a module, and then import it by its name."""

        def look_up(name: str, package: str | None = None) -> Any:
            caller = sys._getframe(1).f_globals
            if modules.is_replaced(name) and _importer(caller) not in _LIBRARIES:
                served.add(caller.get("__name__", ""))
                return answer(modules.stand_in(name))
            return real(name, package)

        return look_up

    with stack:
        stack.enter_context(patch.object(builtins, "__import__", our_import))
        stack.enter_context(patch("importlib.import_module", by_name(import_module, lambda module: module)))
        stack.enter_context(patch("importlib.util.find_spec", by_name(find_spec, lambda module: module.__spec__)))
        patch_what_is_loaded()
        try:
            yield
        finally:  # so that importing them again gives them the real Triton
            for name in served - before:
                package, _, child = name.rpartition(".")
                if sys.modules.pop(name, None) and package in sys.modules:
                    vars(sys.modules[package]).pop(child, None)


def _is_loading(name: str) -> bool:
    return getattr(sys.modules[name.partition(".")[0]].__spec__, "_initializing", False)
