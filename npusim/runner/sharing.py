"""The tensors of a whole run, and how each step sees them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from npusim.errors import Site, error
from npusim.isa.views import Tensor, View
from npusim.lang.operands import Input, Operand, Outline, Prepared
from npusim.runner.runfile import Bind


@dataclass(frozen=True)
class Binding:
    """A kernel's tensor as a run's tensor `name`, reshaped to `shape` and with its axes then put in order `axes`."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def view(self, tensor: Tensor) -> View:
        view = tensor.view.reshape(self.shape)
        return view if self.axes == tuple(sorted(self.axes)) else view.transpose(*self.axes)

    def to_kernel(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.shape).transpose(self.axes)

    def from_kernel(self, values: np.ndarray) -> np.ndarray:
        return values.transpose(np.argsort(self.axes))


@dataclass
class Shared:
    """A tensor of the run. `operand` and `binding` are those of whoever named it first, and say what it starts as."""

    shape: tuple[int, ...]
    operand: Operand
    binding: Binding
    site: Site
    role: str
    given: np.ndarray | None = None

    @property
    def on_chip(self) -> bool:
        return not (isinstance(self.operand, Input) and self.operand.host_only)

    @property
    def outline(self) -> Outline:
        return Outline(self.shape, self.operand.dtype.name)

    def tensor(self) -> Tensor:
        operand = self.operand
        role = operand.role if operand.initial is None else "input"  # to the checks, an input is what starts written
        return Tensor(self.binding.name, "gm", self.shape, operand.dtype, operand.layout, 0, role, self.site)


def outline_through(bind: Bind, outline: Outline, site: Site) -> Outline:
    """What a kernel sees of existing values through a binding."""
    shape = bind.shape or outline.shape
    return Outline(tuple(shape[axis] for axis in _axes(bind, len(shape), site)), outline.dtype)


def share(tensors: dict[str, Shared], local: str, operand: Operand, bind: Bind, site: Site) -> Binding:
    """Bind a kernel's tensor to one of the run's `tensors`, which is added if it is new."""
    axes = _axes(bind, len(operand.shape), site)
    binding = Binding(bind.tensor, tuple(operand.shape[axis] for axis in np.argsort(axes)), axes)
    if bind.shape and bind.shape != binding.shape:
        seen = [bind.shape[axis] for axis in _axes(bind, len(bind.shape), site)]
        raise error("input", f"'{local}' has shape {list(operand.shape)}, but its binding gives {seen}", site)
    first = tensors.get(bind.tensor)
    if operand.layout != "row" and (bind.axes or (first and first.shape != binding.shape)):
        raise error("input", f"'{local}' is stored as {operand.layout}; only a row layout can be reshaped", site)
    if first is None:
        tensors[bind.tensor] = Shared(binding.shape, operand, binding, site, operand.role)
        return binding
    if prod(first.shape) != prod(binding.shape) or _storage(first.operand) != _storage(operand):
        wanted, held = f"{list(operand.shape)} {_storage(operand)}", f"{list(first.shape)} {_storage(first.operand)}"
        raise error("input", f"'{local}' is {wanted}, but '{bind.tensor}' is {held} at {first.site}", site)
    host_only = isinstance(operand, Input) and operand.host_only
    if isinstance(operand, Prepared) or host_only == first.on_chip:
        message = f"'{local}' cannot be '{bind.tensor}': one is prepared on the host before the run, and one is in GM"
        raise error("input", message, site)
    if operand.initial is not None:
        message = f"'{local}' needs its own initial values, so it cannot be '{bind.tensor}', in use since {first.site}"
        raise error("input", message, site)
    if operand.role != "input":
        first.role = "output"
    return binding


def _storage(operand: Operand) -> str:
    return operand.dtype.name + ("" if operand.layout == "row" else f" in {operand.layout} layout")


def _axes(bind: Bind, rank: int, site: Site) -> tuple[int, ...]:
    if bind.axes is None:
        return tuple(range(rank))
    if sorted(bind.axes) != list(range(rank)):
        raise error("input", f"axes must put the numbers 0 to {rank - 1} in some order, but is {bind.axes}", site)
    return tuple(bind.axes)
