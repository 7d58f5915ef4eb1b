"""Random programs on several cores, with flags placed at random: the checker and a brute-force search must agree."""

import random
from collections import Counter, defaultdict
from itertools import product

import pytest

from npusim import ProgramError, timing
from npusim.checks import check
from npusim.checks.ordering import Ordering
from npusim.dtypes import as_dtype
from npusim.hardware import load_hardware
from npusim.isa.instruction import PIPES_OF
from npusim.isa.program import Program
from npusim.isa.sync import has_flags
from npusim.isa.views import Tensor
from npusim.lang.trace import Tracer, launch_cores
from tests.support.oracle import START, Graph, Oracle, verdict_of


class Script:
    """Calls for each core, drawn in an order that could run, and then perhaps shuffled a little."""

    def __init__(self, chip, seed):
        self.chip, self.rng = chip, random.Random(seed)
        self.cores = launch_cores(chip, self.rng.choice(["vector", "mixed"]), self.rng.choice([1, 2, 3]))
        self.calls = defaultdict(list)
        steps = [self.work] * 3 + [self.flag] * 3 + [self.barrier, self.signal, self.signal, self.sync_all]
        for _ in range(self.rng.choice([10, 25, 50])):
            self.rng.choice(steps)(self.rng.choice(self.cores))
        for _ in range(self.rng.choice([0, 1, 4])):
            if calls := self.calls[self.rng.choice(self.cores)]:
                moved = calls.pop(self.rng.randrange(len(calls)))
                if self.rng.random() < 0.9:
                    calls.insert(self.rng.randint(0, len(calls)), moved)

    def work(self, core):
        routes = [("s", "gm"), ("gm", "s"), ("s", "s")]
        routes += [("ub", "gm"), ("gm", "ub"), ("ub", "ub"), ("ub", "s"), ("s", "ub")] * (core.kind != "cube")
        routes += [("l1", "gm"), ("l0a", "l1"), ("gm", "l0c")] * (core.kind != "vector")
        if self.cores[0].kind == "cube" and self.chip.path("l0c", "ub"):
            routes += [("ub", "l0c") if core.kind == "cube" else ("l1", "ub")] * 2
        target, source = self.rng.choice(routes)
        atomic = self.rng.choice([None, "add", "add", "max"]) if (target, source) == ("gm", "ub") else None
        peer = self.rng.randrange(2) if (core.kind, target) == ("cube", "ub") else None
        self.calls[core].append(("work", target, source, self.rng.choice([0, 8, 16]), atomic, peer))

    def flag(self, core):
        source, target = self.rng.sample(PIPES_OF[core.kind], 2)
        if has_flags(self.chip, core.kind, source, target):
            id = self.rng.randrange(2)
            self.calls[core] += [("set_flag", source, target, id), ("wait_flag", source, target, id)]

    def barrier(self, core):
        self.calls[core].append(("barrier", self.rng.choice(["all", *PIPES_OF[core.kind][1:]])))

    def signal(self, core):
        scope = self.rng.choice(["all", "pair", *["group"] * 3 * (self.cores[0].kind == "cube")])
        near = [c for c in self.cores if scope == "all" or c.group(self.chip) == core.group(self.chip)]
        senders = [c for c in near if c.kind == core.kind]
        receivers = [c for c in near if c not in senders] if scope == "group" else senders
        id = self.rng.randrange(16)
        for op, cores in (("signal", senders), ("wait", receivers)):
            for each in cores:
                pipes = PIPES_OF[each.kind][op == "signal" and self.chip.sync.scalar_signals != "any" :]
                self.calls[each].append((op, id, self.rng.choice(pipes), scope))

    def sync_all(self, core):
        among = self.rng.choice([None, core.kind]) if not self.chip.coupled else None
        if self.rng.random() < 0.5:
            for each in self.cores:
                self.calls[each] += [("sync_all", among)] * (among in (None, each.kind))

    def program(self):
        gm = Tensor("w", "gm", (16, 32), as_dtype("fp32"), role="input")

        def body(core):
            tiles = {
                space: getattr(core, space).alloc((16, 16), "fp32", name=space) for space in ("ub", "l1", "l0a", "l0c")
            }
            value = 1.0
            for op, *arguments in self.calls[core.builder.core]:
                if op != "work":
                    getattr(core, op)(*arguments)
                    continue
                target, source, column, atomic, peer = arguments
                tiles["gm"] = gm.view[:, column : column + 16]
                if target == source == "s":
                    core.clean_cache()
                elif target == "s":
                    value = core.load(tiles[source][:1, :1])
                elif source == "s":
                    core.store(tiles[target][:1, :1], value)
                else:
                    core.copy(tiles[target], tiles[source], atomic=atomic, peer=peer)

        return Program([gm], [Tracer(self.chip).launch("random", body, self.cores, "manual")])


def compare(chip, seed):
    program = Script(chip, seed).program()
    graph = Graph(program.launches[0])
    try:
        timing.simulate(program)
    except ProgramError as hang:
        assert graph.hangs(), (seed, str(hang))
        return "hang"
    assert not graph.hangs(), seed
    ordering, ended = Ordering(program.launches[0]), graph.ended()
    work = [(i, item[:2]) for i, item in enumerate(graph.items) if not item[2].is_sync]
    for (i, first), (j, second) in product(work, work):
        assert ordering.precedes(*first, *second) == bool(ended[4 * j + START] >> i & 1), (seed, first, second)
    verdict = Oracle(program).judge(program)
    assert verdict_of(check(program)) == verdict, seed
    return verdict.race


@pytest.mark.parametrize("preset", ["ascend910b2", "ascend950pr", "textbook"])
def test_order_races_lost_sets_and_hangs_agree(preset):
    chip = load_hardware(preset)
    outcomes = Counter(compare(chip, seed) for seed in range(150))
    assert min(outcomes["hang"], outcomes["error"], outcomes[None]) >= 10
