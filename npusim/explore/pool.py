"""Workers that run independent tasks: processes on this machine, or those of a Dask cluster."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, TypeVar

from npusim.errors import NpusimError, error

Item = TypeVar("Item")
Value = TypeVar("Value")

CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Failure:
    """Stands for the value of a task that raised or crashed. `kind` is a diagnostic's kind, or "crash"."""

    kind: str
    message: str
    where: tuple[str, ...] = ()


class Pool(Protocol):
    def run(self, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[int, Value | Failure]]:
        """Each item's position and `task(item)`, in the order of finishing. Tasks, items and values must pickle."""


@contextmanager
def open_pool(workers: int | None = None, scheduler: str | None = None) -> Iterator[Pool]:
    """The Dask cluster at `scheduler`, or else `workers` local processes: by default one for each core."""
    pool = _DaskPool(scheduler) if scheduler else _LocalPool(workers or _usable_cores())
    try:
        yield pool
    finally:
        pool.close()


def attempt(task: Callable[[Item], Value], item: Item) -> Value | Failure:
    try:
        return task(item)
    except NpusimError as problem:
        first = problem.diagnostics[0]
        return Failure(first.kind, first.message, first.where)
    except (Exception, SystemExit) as problem:
        return Failure("crash", f"{type(problem).__name__}: {problem}")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _LocalPool:
    """Each process holds one task at a time, so one that dies costs that task alone and is replaced."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.processes: dict[Connection, multiprocessing.Process] = {}

    def run(self, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[int, Value | Failure]]:
        waiting = enumerate(items)
        busy: dict[Any, int] = {}
        try:
            while True:
                for position, item in islice(waiting, self.workers - len(busy)):
                    channel = next((idle for idle in self.processes if idle not in busy), None) or self._start()
                    busy[channel] = position
                    with suppress(ConnectionError):  # the receiving side reports a dead worker
                        channel.send((task, item))
                if not busy:
                    return
                for finished in wait(list(busy)):
                    value = self._receive(finished)
                    yield busy.pop(finished), value
        finally:
            for channel in busy.keys() & self.processes.keys():
                self._stop(channel)

    def close(self) -> None:
        for channel in list(self.processes):
            self._stop(channel)

    def _start(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self.processes[ours] = process
        return ours

    def _receive(self, channel: Any) -> Any:
        try:
            return channel.recv()
        except (EOFError, ConnectionError):
            self.processes[channel].join(timeout=1)
            return Failure("crash", f"the worker process died with status {self._stop(channel)}")

    def _stop(self, channel: Connection) -> int | None:
        process = self.processes.pop(channel)
        process.kill()
        process.join()
        channel.close()
        return process.exitcode


def _serve(channel: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    os.dup2(2, 1)  # what a user's kernel prints must not get into a table or JSON on stdout
    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(EOFError, ConnectionError):
        while parent.sentinel not in wait([channel, parent.sentinel]):
            channel.send(attempt(*channel.recv()))


class _DaskPool:
    """The scheduler moves the tasks of a lost worker to the others."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise error("input", "--scheduler needs Dask. In npusim's folder, run: pip install '.[cluster]'") from None
        try:
            self.client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as problem:
            raise error("input", f"cannot reach a Dask scheduler at '{address}': {problem}") from None

    def run(self, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[int, Value | Failure]]:
        from distributed import KilledWorker, as_completed

        # Dask looks inside plain tuples, lists and dicts for tasks of its own; it leaves a _Call alone.
        positions = {self.client.submit(_Call(task, item), pure=False): at for at, item in enumerate(items)}
        for future in as_completed(positions, loop=self.client.loop):
            try:
                value = future.result()
            except KilledWorker:
                value = Failure("crash", "every worker that tried this point died")
            except Exception as problem:
                raise error("input", f"the Dask cluster could not run a task: {problem!r}") from None
            yield positions.pop(future), value

    def close(self) -> None:
        self.client.close()


class _Call:
    def __init__(self, task: Callable[[Any], Any], item: object) -> None:
        self.task, self.item = task, item

    def __call__(self) -> Any:
        return attempt(self.task, self.item)
