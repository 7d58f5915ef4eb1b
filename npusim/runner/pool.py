"""Workers that run independent tasks: processes on this machine, or those of a Dask cluster."""

import logging
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pebble import ProcessExpired, ProcessPool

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


def open_pool(workers: int | None = None, scheduler: str | None = None) -> "closing[Pool]":
    """The Dask cluster at `scheduler`, or else `workers` local processes: by default one for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return closing(Pool(_Cluster(scheduler) if scheduler else _Processes(workers or cores)))


def open_pool_for(work: object, workers: int | None, scheduler: str | None) -> "closing[Pool]":
    """For a caller in Python: its own process, unless it asks for others, to which `work` must then be able to go."""
    if scheduler is None and workers in (None, 1):
        return closing(Pool(_ThisProcess()))
    if scheduler is None:
        if not (isinstance(workers, int) and workers > 0):
            raise error("input", f"workers must be a positive whole number, not {workers!r}")
        try:
            pickle.dumps(work)
        except (pickle.PicklingError, AttributeError, TypeError) as problem:
            advice = "Name the kernel as 'file.py:function', or leave out `workers`"
            raise error("input", f"this run cannot be sent to other processes ({problem}). {advice}") from None
    return open_pool(workers, scheduler)


class Pool:
    def __init__(self, workers: "_ThisProcess | _Processes | _Cluster") -> None:
        self._workers, self.close = workers, workers.close

    def run(self, task: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[tuple[int, Value | Failure]]:
        """Each item's position and `task(item)`, in the order of finishing. A task whose worker dies is retried."""
        workers, waiting = self._workers, deque((position, item, 1) for position, item in enumerate(items))
        running: dict[Future, tuple[int, Item, int]] = {}
        while waiting or running:
            while waiting and len(running) < workers.width:
                position, item, attempt = waiting.popleft()
                running[workers.submit(partial(_attempt, task, item))] = position, item, attempt
            if not (finished := wait(running, 1, FIRST_COMPLETED).done):
                workers.watch()
            for future in finished:
                position, item, attempt = running.pop(future)
                if not workers.died(future):
                    yield position, future.result()
                elif attempt < workers.attempts:
                    waiting.appendleft((position, item, attempt + 1))
                else:
                    yield position, Failure("crash", "every worker that tried it died")


def _attempt(task: Callable[[Item], Value], item: Item) -> Value | Failure:
    try:
        return task(item)
    except NpusimError as problem:
        first = problem.diagnostics[0]
        return Failure(first.kind, first.message, first.where)
    except (Exception, SystemExit) as problem:
        return Failure("crash", f"{type(problem).__name__}: {problem}")


class _ThisProcess:
    width = attempts = 1

    def submit(self, call: Callable[[], Any]) -> Future:
        future: Future = Future()
        future.set_result(call())
        return future

    def died(self, future: Future) -> bool:
        return False

    def close(self) -> None:
        """There is nothing to stop, or to watch."""

    watch = close


class _Processes:
    """A pebble pool for each process: those of one pool share a lock, which a killed one could take with it."""

    def __init__(self, width: int) -> None:
        self.width, self.attempts = width, 3
        self._last_task: dict[ProcessPool, Future] = {}

    def submit(self, call: Callable[[], Any]) -> Future:
        idle = (pool for pool, last in self._last_task.items() if last.done() and not last.exception() and pool.active)
        # What a user's kernel prints must not get into a table or JSON on stdout.
        pool = next(idle, None) or ProcessPool(1, initializer=os.dup2, initargs=(2, 1))
        self._last_task[pool] = pool.schedule(call)
        return self._last_task[pool]

    def watch(self) -> None:
        """Fails a task that was handed over just as its process died, which pebble would never answer."""
        for pool, last in self._last_task.items():
            if not pool.active:
                with suppress(InvalidStateError):
                    last.set_exception(BrokenExecutor())

    def died(self, future: Future) -> bool:
        if died := isinstance(future.exception(), ProcessExpired | BrokenExecutor):
            self._stop([pool for pool, last in self._last_task.items() if last is future])
        return died

    def close(self) -> None:
        self._stop(list(self._last_task))

    def _stop(self, pools: list[ProcessPool]) -> None:
        for pool in pools:
            pool.stop()
        for pool in pools:
            pool.join()
            del self._last_task[pool]


class _Cluster:
    width, attempts = 2000, 1  # the scheduler itself moves the tasks of a lost worker

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise error("input", "--scheduler needs Dask. In npusim's folder, run: pip install '.[cluster]'") from None
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # its tracebacks repeat the errors below
        self._address, self._idle = address, False
        try:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already has an event loop
                thread.submit(_require_scheduler, address).result()
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except Exception as problem:
            cause = f"no answer in {CONNECT_SECONDS} s" if isinstance(problem, TimeoutError) else problem
            advice = "Give the address that 'dask scheduler' prints, such as tcp://HOST:8786, not its dashboard's"
            raise error("input", f"there is no Dask scheduler to use at '{address}' ({cause}). {advice}") from None
        self.submit = self._client.get_executor(pure=False).submit

    def watch(self) -> None:
        was_idle, self._idle = self._idle, not self._client.scheduler_info().get("workers")
        if self._idle and not was_idle:
            print(f"Waiting for workers to join the cluster at {self._address}. Ctrl-C stops.", file=sys.stderr)

    def died(self, future: Future) -> bool:
        from distributed import KilledWorker

        if future.cancelled():
            raise error("input", f"lost the connection to the Dask scheduler at '{self._address}'")
        if (problem := future.exception()) and not isinstance(problem, KilledWorker):
            raise error("input", f"the Dask cluster could not run a task: {problem!r}")
        return problem is not None

    def close(self) -> None:
        self._client.close()


def _require_scheduler(address: str) -> None:
    """A Client's timeout does not cover its handshake, so it would wait for ever on another kind of server."""
    import asyncio

    from distributed import Security, rpc

    async def identify() -> Any:
        async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
            return await server.identity()

    if (kind := asyncio.run(asyncio.wait_for(identify(), CONNECT_SECONDS))["type"]) != "Scheduler":
        raise ValueError(f"it is a {kind}")
