"""The GM tensors of each product in a batch or a group."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import npusim as npu
from npusim.kernels.matmul.spec import Spec


class Problem(NamedTuple):
    """One product's matrices, as the Cube reads them."""

    a: npu.View
    b: npu.View
    c: npu.View
    addend: npu.View | None
    a_scales: npu.View | None
    b_scales: npu.View | None
    b_index: npu.View | None
    bias: npu.View | None
    scale_c: npu.View | None


class Problems(dict[int, Problem]):
    """By number, cut from the kernel's tensors when first asked for."""

    def __init__(self, spec: Spec, tensors: Mapping[str, npu.View]) -> None:
        self._rows, self._tensors = spec.params.rows, tensors
        self._tops = [0, *accumulate(self._rows)]

    def __missing__(self, number: int) -> Problem:
        def of(name: str, by_rows: bool) -> npu.View | None:
            # Where the Cube reads another form of an operand than the user gives, that is NAME_elements.
            view = self._tensors.get(f"{name}_elements") or self._tensors.get(name)
            if view is None or view.ndim == 3:
                return view and view[number]
            return view[self._tops[number] : self._tops[number + 1]] if by_rows else view

        views = [of(name, name in ("a", "c", "addend", "a_scales")) for name in Problem._fields]
        self[number] = Problem._make(views)
        return self[number]
