"""The kernel language: the Scalar unit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from npusim.errors import error
from npusim.isa.instruction import Register, require_space
from npusim.isa.scalar import Compute, Load, Store
from npusim.isa.views import View
from npusim.lang.emitter import Emitter, single


def _operator(operation: str, reflected: bool = False) -> Callable[..., Scalar]:
    def apply(self: Scalar, other: Scalar | float | None = None) -> Scalar:
        a, b = (other, self) if reflected else (self, other)
        return self._core._compute(operation, a, b, None, None)

    return apply


class Scalar:
    """A value in a register. It takes arithmetic and comparisons, but is not known while the kernel is traced."""

    def __init__(self, core: ScalarOps, register: Register, free: list[Register]) -> None:
        self._core, self.register, self._free = core, register, free

    def __del__(self) -> None:
        # Reusing registers lets the iterations of a loop share their instructions.
        self._free.append(self.register)

    def __bool__(self) -> NoReturn:
        raise error(
            "unsupported",
            "control flow and indices cannot depend on a value computed within the launch. "
            "Use compute('select', ...) for a choice of value, or peek to read an input.",
        )

    __index__ = __int__ = __float__ = __bool__
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    __hash__ = None  # type: ignore[assignment]


Number = Scalar | Register | float


def operand(value: Any) -> Any:
    return value.register if value.__class__ is Scalar else value


class ScalarOps(Emitter):
    """Loads, stores and arithmetic on single values. `into` names a register, for front ends that keep their own."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._free_registers: list[Register] = []
        self._register_count = 0

    def _result(self, into: Register | None) -> Scalar:
        if into is not None:
            return Scalar(self, into, [])
        if not self._free_registers:
            self._free_registers.append(Register(f"r{self._register_count}"))
            self._register_count += 1
        return Scalar(self, self._free_registers.pop(), self._free_registers)

    def load(self, src: View, *, into: Register | None = None) -> Scalar:
        """Read one element of UB or GM."""
        require_space(src, ("gm", "ub"), "the operand of load")
        result = self._result(into)
        self._emit((single, Load, src.form, result.register), src.gm_offset)
        return result

    def store(self, dst: View, value: Number) -> None:
        """Write one element of UB or GM."""
        require_space(dst, ("gm", "ub"), "the operand of store")
        self._emit((single, Store, dst.form, operand(value)), dst.gm_offset)

    def compute(
        self,
        operation: str,
        a: Number,
        b: Number | None = None,
        c: Number | None = None,
        *,
        into: Register | None = None,
    ) -> Scalar:
        """Scalar arithmetic that has no Python operator: `max`, `min`, `sqrt`, `int`, `float` and `select`."""
        return self._compute(operation, a, b, c, into)

    def _compute(self, operation: str, a: Any, b: Any, c: Any, into: Register | None) -> Scalar:
        result = self._result(into)
        self._emit((single, Compute, operation, operand(a), operand(b), operand(c), result.register), depth=3)
        return result
