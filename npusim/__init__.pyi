"""The public names, for type checkers and editors. `__init__.py` imports each on first use."""

from npusim.dtypes import DType, as_dtype
from npusim.errors import Diagnostic, InputError, NpusimError, ProgramError, error
from npusim.explaining import compare, explain
from npusim.explore.sweeping import sweep
from npusim.explore.tuning import tune
from npusim.hardware import Hardware
from npusim.isa.layouts import ceil_div, round_up, spans
from npusim.isa.views import View
from npusim.lang.buffers import Ring
from npusim.lang.core import Core
from npusim.lang.kernel import Kernel, Params, kernel
from npusim.lang.operands import Expect, Input, Output, Prepared, Shape, TypeName, Workspace
from npusim.lang.scalars import Scalar
from npusim.models.result import model
from npusim.result import Result, run
from npusim.timing.sketch import Activity, Sketch
from npusim.version import __version__ as __version__

__all__ = [
    "Activity",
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
    "Sketch",
    "TypeName",
    "View",
    "Workspace",
    "as_dtype",
    "ceil_div",
    "compare",
    "error",
    "explain",
    "kernel",
    "model",
    "round_up",
    "run",
    "spans",
    "sweep",
    "tune",
]
