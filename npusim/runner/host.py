"""What the host does before a run: it makes each tensor's first values, and only when somebody needs them."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from npusim.errors import Site, error
from npusim.frontends.user_code import guarded
from npusim.lang.job import Job
from npusim.lang.operands import Input, Prepared
from npusim.runner.inputs import generator, random_values, rounded
from npusim.runner.sharing import Binding, Shared


class LazyArrays(Mapping[str, np.ndarray]):
    """Arrays by name, each made when it is first read."""

    def __init__(self, names: Collection[str], make: Callable[[str], np.ndarray]) -> None:
        self._names, self._make = names, make
        self._made: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<arrays {', '.join(self._names)}>"


class Host:
    """Random values are made afresh from the seed each time, so only peeked and prepared ones are kept."""

    def __init__(self, shared: dict[str, Shared], steps: list[tuple[Job, dict[str, Binding], Site]], seed: int) -> None:
        self._shared, self._steps, self._seed = shared, steps, seed
        self._kept: dict[str, np.ndarray] = {}

    def has_values(self, name: str) -> bool:
        operand = self._shared[name].operand
        return operand.role == "input" or operand.initial is not None

    def peek(self, name: str) -> np.ndarray:
        if self._shared[name].role != "input" and len(self._steps) > 1:
            raise error("unsupported", f"a step of this chain writes '{name}', so control flow cannot depend on it")
        self._kept[name] = self.values(name)
        return self._kept[name]

    def values(self, name: str) -> np.ndarray:
        """What a tensor holds when the run starts."""
        shared = self._shared[name]
        operand = shared.operand
        if shared.given is not None:
            return shared.given
        if isinstance(operand, Prepared) and name not in self._kept:
            self._prepare(name)
        if name in self._kept:
            return self._kept[name]
        if not isinstance(operand, Input):
            if operand.initial is None:
                raise error("input", f"'{name}' has no values until a kernel has written it", shared.site)
            return self._fit(name, operand.initial, broadcast=True)
        rng = generator(self._seed, name)
        if operand.random is None:
            return random_values(rng, shared.shape, operand.dtype)
        with guarded(shared.site):
            return self._fit(name, operand.random(rng, operand.shape))

    def _prepare(self, name: str) -> None:
        job, bindings, site = next(step for step in self._steps if self._shared[name].binding in step[1].values())
        assert job.prepare
        inputs = [local for local, operand in job.tensors.items() if isinstance(operand, Input)]
        made = job.prepare(
            LazyArrays(inputs, lambda local: bindings[local].to_kernel(self.values(bindings[local].name)))
        )
        for local, operand in job.tensors.items():
            if isinstance(operand, Prepared):
                if local not in made:
                    raise error("input", f"the prepare hook of {job.name} gives no '{local}'", site)
                self._kept[bindings[local].name] = self._fit(bindings[local].name, made[local])

    def _fit(self, name: str, values: ArrayLike, broadcast: bool = False) -> np.ndarray:
        """Values that a kernel's own code made, in the type and shape of the run's tensor."""
        shared = self._shared[name]
        shape, array = shared.operand.shape, np.asarray(values)
        if array.dtype.kind not in "biuf" or (array.shape != shape and not (broadcast and array.size == 1)):
            message = f"'{name}' needs numbers of shape {list(shape)}, not {array.dtype} of shape {list(array.shape)}"
            raise error("input", message, shared.site)
        array = np.broadcast_to(rounded(array, shared.operand.dtype), shape)
        return shared.binding.from_kernel(array).reshape(shared.shape)
