"""The modules that stand in for Triton and its companions, and the adoption of kernels made by the real one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from operator import index
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from npusim.errors import error
from npusim.hardware import Hardware

from . import jit
from .language import names, operations, types

CHIP: ContextVar[Hardware] = ContextVar("chip")
"""What device queries describe."""
TRITON_VERSION = "3.2.0"
"""The release that Triton-Ascend follows."""


class Lacking:
    """A name that may be imported, and is refused only when it is used."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Lacking:
        if name.startswith("_"):
            raise AttributeError(name)
        return Lacking(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise error("unsupported", f"npusim has no {self.__name__}")

    __getitem__ = __call__


class Inert:
    """Stands for what changes no result, such as a stream or a profiler. As a decorator it changes nothing."""

    def __getattr__(self, name: str) -> Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **named: Any) -> Any:
        return args[0] if len(args) == 1 and callable(args[0]) and not named else self

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *failure: object) -> None:
        pass


class StandIn(ModuleType):
    """A module. Files test `tl` itself for its features, so there a name that it lacks is simply missing."""

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if name.startswith("__") or (self.__name__ == "triton.language" and name not in _SUBMODULES):
            raise AttributeError(f"npusim has no {path}", name=name, obj=self)
        return stand_in(path) if _names(path) is not None else Lacking(path)


def cdiv(x: Any, y: Any) -> Any:
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0


def device_properties(device: Any = None) -> dict[str, int]:
    chip = CHIP.get()
    counts = dict.fromkeys(("num_vectorcore", "multiprocessor_count"), chip.vector_cores)
    return {**counts, "num_aicore": chip.cube_cores, "max_shared_mem": chip.buffers["ub"]}


def _torch_properties(device: Any = None) -> SimpleNamespace:
    chip = CHIP.get()
    counts = dict.fromkeys(("vector_core_num", "multi_processor_count"), chip.vector_cores)
    sizes = {"L2_cache_size": chip.memory.l2_size, "total_memory": chip.memory.hbm_size}
    return SimpleNamespace(name=chip.name, cube_core_num=chip.cube_cores, **sizes, **counts)


class _Event(Inert):
    """It tells simulated time."""

    def __init__(self, *args: Any, **named: Any) -> None:
        self.time_ms = 0.0

    def record(self, stream: Any = None) -> None:
        self.time_ms = sum(jit.LAUNCHER.get().times_us) / 1000

    def elapsed_time(self, end: _Event) -> float:
        return end.time_ms - self.time_ms


class _Device(Inert):
    """`torch.npu`."""

    is_available = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    is_current_stream_capturing = staticmethod(lambda: False)
    get_device_name = staticmethod(lambda device=None: CHIP.get().name)
    get_device_capability = staticmethod(lambda device=None: (0, 0))
    get_device_properties = staticmethod(_torch_properties)
    Event = _Event


def _do_bench(fn: Callable[[], Any], *args: Any, quantiles: Any = None, **options: Any) -> Any:
    """The simulated milliseconds of the launches that one call makes."""
    times = jit.LAUNCHER.get().times_us
    before = len(times)
    fn()
    return [sum(times[before:]) / 1000] * len(quantiles) if quantiles else sum(times[before:]) / 1000


def _register_op(op_name: str, op_func: Callable[..., Any], *args: Any, **options: Any) -> None:
    setattr(sys.modules["torch"].ops.vllm, op_name, op_func)


@dataclass
class HostDescriptor:
    """A tensor descriptor that the host makes."""

    base: Any
    shape: Any
    strides: Any
    block_shape: Any

    @classmethod
    def from_tensor(cls, tensor: Any, block_shape: Any) -> HostDescriptor:
        return cls(tensor, tensor.shape, tensor.stride(), block_shape)


NPU = _Device()
_ACTIVE = SimpleNamespace(
    utils=SimpleNamespace(get_device_properties=device_properties, get_aicore_num=lambda: CHIP.get().cube_cores),
    get_current_device=lambda: 0,
    get_current_stream=lambda device=None: 0,
    get_current_target=lambda: SimpleNamespace(backend="npu", arch=CHIP.get().name, warp_size=0),
    get_active_torch_device=lambda: "npu",
)
_FAILURES = {
    name: type(name, (Exception,), {}) for name in ("OutOfResources", "CompilationError", "MLIRCompilationError")
}
"""For `except` clauses. Nothing raises them."""
_TRITON = {
    **{f.__name__: f for f in (jit.jit, jit.autotune, jit.heuristics, jit.Config, cdiv, next_power_of_2)},
    "JITFunction": jit.JitFunction,
    "KernelInterface": jit.Launchable,
    "Autotuner": jit.Autotuner,
    "Heuristics": jit.Heuristics,
    "constexpr_function": Inert(),
    "set_allocator": Inert(),
    **_FAILURES,
    "reinterpret": lambda tensor, dtype: SimpleNamespace(base=tensor, dtype=dtype, data_ptr=tensor.data_ptr),
    "__version__": TRITON_VERSION,
}
_SUBMODULES = ("core", "standard", "random", "math", "extra", "libdevice")
_BY_PATH: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("triton", "triton.runtime.jit", "triton.runtime.autotuner"), _TRITON),
    **{f"triton.language{part}": names.NAMES for part in ("", ".core", ".random")},
    "triton.language.standard": names.NAMES | {"_log2": lambda n: index(n).bit_length() - 1},
    "triton.runtime": {name: value for name, value in _TRITON.items() if name != "jit"},
    "triton.runtime.driver": {"active": _ACTIVE, "driver": SimpleNamespace(active=_ACTIVE)},
    **dict.fromkeys(("triton.runtime.errors", "triton.compiler.errors"), _FAILURES),
    "triton.backends.ascend.testing": {"do_bench_npu": _do_bench},
    "triton.runtime.libentry": {"libentry": Inert()},
    "triton.tools.tensor_descriptor": {"TensorDescriptor": HostDescriptor},
    "triton.testing": {
        "do_bench": _do_bench,
        "Benchmark": Inert(),
        "perf_report": lambda _: lambda fn: Lacking("perf_report"),
    },
    "torch_npu": {"npu": NPU, "profiler": Inert(), "__version__": "0"},
    "vllm.utils.math_utils": {"cdiv": cdiv, "next_power_of_2": next_power_of_2},
    "vllm.utils.platform_utils": {"num_compute_units": lambda device=None: CHIP.get().vector_cores},
    "vllm.utils.torch_utils": {"direct_register_custom_op": _register_op},
    "vllm.logger": {"init_logger": Inert(), "logger": Inert()},
    "vllm_ascend.ops.triton.triton_utils": {
        **names.EXTENSIONS,
        "get_vectorcore_num": lambda: CHIP.get().vector_cores,
        "get_aicore_num": lambda: CHIP.get().cube_cores,
        "init_device_properties_triton": Inert(),
    },
}
_BY_LAST_WORD: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("math", "libdevice"), operations.MATHS | {"flip": operations.flip}),
    "extension": names.EXTENSIONS | {"scope": lambda *args, **named: nullcontext()},
    **{word: {} for word in ("extra", "cann", "ascend", "cuda")},
}
"""Below `triton.language`, where releases differ in the path."""


def _names(path: str) -> dict[str, Any] | None:
    if path == "vllm.triton_utils":
        modules = {"triton": "triton", "tl": "triton.language", "tldevice": "triton.language.extra.libdevice"}
        return {"HAS_TRITON": True, **{name: stand_in(module) for name, module in modules.items()}}
    if path not in _BY_PATH and path.startswith("triton.language."):
        return _BY_LAST_WORD.get(path.rpartition(".")[2])
    return _BY_PATH.get(path)


@cache
def stand_in(path: str) -> StandIn:
    module = StandIn(path)
    vars(module).update(_names(path) or {}, __spec__=ModuleSpec(path, None))
    return module


def is_replaced(path: str) -> bool:
    """Whether a module is never taken from what is installed."""
    if path.endswith(".triton_utils"):
        return _names(path) is not None
    return path.partition(".")[0] in ("triton", "torch_npu")


def is_offered(path: str) -> bool:
    """Whether we have a few names of a module of vLLM, for where that is not installed."""
    return path in _BY_PATH and path.partition(".")[0] not in sys.modules and not find_spec(path.partition(".")[0])


def imported(path: str, fromlist: Any) -> ModuleType:
    """What `__import__` returns."""
    return stand_in(path if fromlist else path.partition(".")[0])


class _Translated:
    """A user's module, as a kernel that was made by the real Triton sees it."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return adopt(getattr(self._module, name))


def adopt(value: Any) -> Any:
    """Our own version of an object of the real Triton's. Anything else is returned as it is."""
    if isinstance(value, ModuleType) and not isinstance(value, StandIn):
        return stand_in(value.__name__) if is_replaced(value.__name__) else _Translated(value)
    if type(value) in (tuple, list):
        return type(value)(map(adopt, value))
    function = getattr(value, "fn", value) if type(value).__module__.startswith("triton.") else value
    if callable(function) and hasattr(function, "__name__") and str(function.__module__).startswith("triton.language"):
        name = function.__name__
        return names.NAMES.get(name) or operations.MATHS.get(name) or Lacking(f"tl.{name}")
    if not type(value).__module__.startswith("triton."):
        return value
    match type(value).__name__:
        case "constexpr":
            return adopt(value.value)
        case "dtype":
            return types.ELEMENT_TYPES[value.name]
        case "Autotuner":
            configs = [jit.Config(each.kwargs, pre_hook=each.pre_hook) for each in value.configs]
            return jit.Autotuner(adopt(value.fn), None, configs)
        case "Heuristics":
            return jit.Heuristics(adopt(value.fn), None, value.values)
        case "JITFunction" | "InterpretedFunction":
            return _adopted(value.fn)
        case "TensorDescriptor":
            return HostDescriptor(value.base, value.shape, value.strides, value.block_shape)
        case "ConstexprFunction":
            return value.fn
    return Lacking(f"{type(value).__module__}.{type(value).__name__}")


@cache
def _adopted(function: Any) -> jit.JitFunction:
    return jit.JitFunction(function, adopt)
