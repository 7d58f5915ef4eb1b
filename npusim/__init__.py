"""A cycle-approximate simulator of a Da Vinci-like NPU. Start with `npusim.run`; write kernels with `npusim.kernel`."""

from importlib import import_module
from typing import Any

from npusim.version import __version__ as __version__

# Names are imported on first use, so that `npusim --help` does not wait for NumPy and pydantic.
_HOMES = {
    "errors": ("Diagnostic", "InputError", "NpusimError", "ProgramError", "error"),
    "dtypes": ("DType", "as_dtype"),
    "hardware": ("Hardware",),
    "isa.layouts": ("ceil_div", "round_up", "spans"),
    "isa.views": ("View",),
    "timing.sketch": ("Activity", "Sketch"),
    "lang.buffers": ("Ring",),
    "lang.core": ("Core",),
    "lang.kernel": ("Kernel", "Params", "kernel"),
    "lang.operands": ("Expect", "Input", "Output", "Prepared", "Shape", "TypeName", "Workspace"),
    "lang.scalars": ("Scalar",),
    "result": ("Result", "run"),
    "models.result": ("model",),
    "explaining": ("compare", "explain"),
    "explore.sweeping": ("sweep",),
    "explore.tuning": ("tune",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"npusim.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'npusim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
