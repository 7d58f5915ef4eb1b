"""Run a script's Triton launches on the simulated chip."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from npusim.errors import Site
from npusim.files.documents import Document
from npusim.frontends.triton import host, job, modules
from npusim.frontends.triton.grid import Pointer
from npusim.frontends.triton.jit import LAUNCHER, Autotuner, Launchable
from npusim.hardware import DEFAULT_PRESET, load_hardware
from npusim.isa import formats
from npusim.result import Result, run
from npusim.runner.sources import load_document

__all__ = ["simulate"]


@contextmanager
def simulate(
    hardware: Any = DEFAULT_PRESET,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_launch: Callable[[Result], None] | None = None,
) -> Iterator[list[Result]]:
    """Simulate each `kernel[grid](...)` within, and write its results back. It yields the list of their Results.

    Tensors are torch's, on the device `npu` or the CPU, or NumPy arrays. Within, `import triton` needs no Triton.
    `hardware` and `overrides` are as for `npusim.run`. With `on_launch`, each Result goes there and not to the list.
    """
    results: list[Result] = []
    launcher = _Launcher(
        load_document(Document({"hardware": hardware}, lines=Site("hardware", 0)), overrides),
        on_launch or results.append,
    )
    chip = load_hardware(launcher.settings.data["hardware"], launcher.settings, ("hardware",))
    tokens = LAUNCHER.set(launcher), modules.CHIP.set(chip)
    try:
        with host.stand_ins():
            yield results
    finally:
        LAUNCHER.reset(tokens[0])
        modules.CHIP.reset(tokens[1])


class _Launcher:
    def __init__(self, settings: Document, report: Callable[[Result], None]) -> None:
        self.settings, self._report, self.times_us = settings, report, list[float]()

    def __call__(self, kernel: Launchable, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """Of an autotuned kernel's configurations, the first that fits UB is taken. It gives all the arguments."""
        given = job.bind(kernel, args, named)
        configs = job.configurations(kernel, given)
        for config in configs:
            arguments, options = job.complete(kernel, given, config)
            if config.pre_hook:
                config.pre_hook(arguments)
            if not prod(shape := job.grid_shape(grid, arguments)):
                return arguments | options
            memory = _Memory(arguments)
            launch = job.ScriptLaunch(kernel.function, memory.arguments | options, memory.addresses)
            keys = {"kernel": launch, "grid": shape, "args": list(memory.entries())}
            result = run(Document(self.settings.data | keys, lines=_launching_line()))
            if not any(each.kind == "capacity" and each.severity == "error" for each in result.diagnostics):
                break
        for tuner in kernel.layers():
            if isinstance(tuner, Autotuner):
                tuner.best_config = config
                result.notes += [f"autotune took {config.kwargs}, the first of {len(configs)} that fits"] * (
                    len(configs) > 1
                )
        memory.write_back(result)
        self.times_us.append(result.time_us)
        self._report(result)
        return arguments | options


def _launching_line() -> Site:
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"] in (__name__, Launchable.__module__):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


class _Memory:
    """The storages behind a launch's arguments. Each becomes a GM tensor, named after its first parameter."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._views: dict[str, list[host.HostTensor]] = {}
        self.addresses: dict[str, int] = {}
        self.arguments = {name: self._passed(name, value) for name, value in arguments.items()}
        for name, views in list(self._views.items()):
            for number, target in enumerate(host.pointed_to(views[0])):
                self._add(f"{name}.{number}", target)

    def _add(self, name: str, tensor: host.HostTensor) -> str:
        shared = (
            other for other, address in self.addresses.items() if address == tensor.address and tensor.memory.size
        )
        name = next(shared, name)
        self._views.setdefault(name, []).append(tensor)
        self.addresses[name] = tensor.address
        return name

    def _passed(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(self._passed(f"{name}.{at}", each) for at, each in enumerate(value))
        if isinstance(value, modules.HostDescriptor):
            return replace(value, base=self._passed(name, value.base))
        if tensor := host.as_host_tensor(value):
            return Pointer(self._add(name, tensor), tensor.dtype, tensor.offset, tensor.length)
        return value

    def _codes(self, name: str) -> tuple[np.ndarray, Any]:
        """A storage as an array of its tensors' one type, or else of bytes, and that type."""
        first, *others = self._views[name]
        dtype = first.dtype.stored
        assert dtype
        if any(other.dtype is not first.dtype for other in others) or first.memory.size % first.dtype.itemsize:
            return first.memory, "uint8"
        codes = first.memory.view(dtype.codes) if first.memory.size else np.zeros(1, dtype.codes)
        return codes.reshape(first.shape) if first.shape and codes.size == prod(first.shape) else codes, dtype.name

    def entries(self) -> Iterator[dict[str, Any]]:
        for name in self.addresses:
            codes, dtype = self._codes(name)
            yield {"name": name, "file": formats.decode(codes.copy(), dtype), "shape": codes.shape, "dtype": dtype}

    def write_back(self, result: Result) -> None:
        for name in result.checked["outputs"] + result.checked["unchecked"]:
            codes, dtype = self._codes(name)
            codes[...] = formats.encode(result.tensors[name], dtype)
