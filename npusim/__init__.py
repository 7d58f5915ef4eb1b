"""A cycle-approximate simulator of a Da Vinci-like NPU. Start with `npusim.run`; write kernels with `npusim.kernel`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npusim.version import __version__ as __version__

if TYPE_CHECKING:
    from npusim.dtypes import DType, as_dtype
    from npusim.errors import Diagnostic, InputError, NpusimError, ProgramError, error
    from npusim.hardware import Hardware
    from npusim.isa.layouts import ceil_div, round_up, spans
    from npusim.isa.views import View
    from npusim.lang.buffers import Ring
    from npusim.lang.core import Core
    from npusim.lang.kernel import Kernel, Params, kernel
    from npusim.lang.operands import Expect, Input, Output, Prepared, Shape, TypeName, Workspace
    from npusim.lang.scalars import Scalar
    from npusim.result import Result, run

__all__ = [
    "Core",
    "DType",
    "Diagnostic",
    "Expect",
    "Hardware",
    "Input",
    "InputError",
    "Kernel",
    "NpusimError",
    "Output",
    "Params",
    "Prepared",
    "ProgramError",
    "Result",
    "Ring",
    "Scalar",
    "Shape",
    "TypeName",
    "View",
    "Workspace",
    "as_dtype",
    "ceil_div",
    "error",
    "kernel",
    "round_up",
    "run",
    "spans",
]

# Names are imported on first use, so that `npusim --help` does not wait for NumPy and pydantic.
_HOMES = {
    "errors": ("Diagnostic", "InputError", "NpusimError", "ProgramError", "error"),
    "dtypes": ("DType", "as_dtype"),
    "hardware": ("Hardware",),
    "isa.layouts": ("ceil_div", "round_up", "spans"),
    "isa.views": ("View",),
    "lang.buffers": ("Ring",),
    "lang.core": ("Core",),
    "lang.kernel": ("Kernel", "Params", "kernel"),
    "lang.operands": ("Expect", "Input", "Output", "Prepared", "Shape", "TypeName", "Workspace"),
    "lang.scalars": ("Scalar",),
    "result": ("Result", "run"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"npusim.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'npusim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
