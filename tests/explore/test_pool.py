import multiprocessing
import os
import signal
import time
from pathlib import Path

from npusim.errors import error
from npusim.runner.pool import Failure, open_pool


def misbehave(item):
    if item == "refuse":
        raise error("capacity", "too big", "k.py:3")
    if item == "die":
        os._exit(9)
    if item == "hang":
        time.sleep(600)
    return 12 // item


def test_a_task_that_fails_or_dies_costs_only_itself():
    with open_pool(2) as pool:
        values = dict(pool.run(misbehave, [1, "die", 2, "refuse", 0, "die", 3]))
    assert [values[at] for at in (0, 2, 6)] == [12, 6, 4]
    assert values[1] == values[5] == Failure("crash", "every worker that tried it died")
    assert values[3] == Failure("capacity", "too big", ("k.py:3",))
    assert values[4].message.startswith("ZeroDivisionError")


def die_once(marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return os.getpid()


def test_a_worker_killed_in_a_task_or_between_tasks_costs_nothing(tmp_path):
    with open_pool(1) as pool:
        ((_, worker),) = pool.run(die_once, [tmp_path / "died"])
        os.kill(worker, signal.SIGKILL)
        assert dict(pool.run(misbehave, [6, 12])) == {0: 2, 1: 1}


def test_an_abandoned_run_does_not_leak_into_the_next_and_leaves_no_process():
    before = set(multiprocessing.active_children())
    with open_pool(2) as pool:
        first = pool.run(misbehave, ["hang", 4])
        assert next(first) == (1, 3)
        first.close()
        assert dict(pool.run(misbehave, [6, 12])) == {0: 2, 1: 1}
    assert set(multiprocessing.active_children()) == before
