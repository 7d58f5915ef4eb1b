"""T0, the unit of the speed targets: the seconds that SimPy needs to step a 4096³ matmul at one event an instruction.

The matmul is double buffered with hand-placed flags, on 24 cores of four pipes: about 380,000 instructions.
"""

import time
from collections import defaultdict

import simpy

CORES, TILES, K_STEPS = 24, 512, 16


def program(tiles):
    """(pipe, action, operand) in program order."""
    yield from (("mte1", "set", ("mte1", "mte2", i)) for i in range(4))
    yield from (("m", "set", ("m", "mte1", i)) for i in range(4))
    yield "fix", "set", ("fix", "m", 0)
    for _ in range(tiles):
        yield "m", "wait", ("fix", "m", 0)
        for k in range(K_STEPS):
            in_l1 = {k % 2: 600, 2 + k % 2: 1200}
            for slot, cycles in in_l1.items():
                yield from (("mte2", "wait", ("mte1", "mte2", slot)), ("mte2", "work", cycles))
                yield from flag("mte2", "mte1", slot)
            for step in range(4):
                in_l0 = {step % 2: 64, 2 + step % 2: 256}
                for slot, cycles in in_l0.items():
                    yield from (("mte1", "wait", ("m", "mte1", slot)), ("mte1", "work", cycles))
                yield from (*flag("mte1", "m", 0), ("m", "work", 512))
                yield from (("m", "set", ("m", "mte1", slot)) for slot in in_l0)
            yield from (("mte1", "set", ("mte1", "mte2", slot)) for slot in in_l1)
        yield from (*flag("m", "fix", 0), ("fix", "work", 1000), ("fix", "set", ("fix", "m", 0)))


def flag(source, target, number):
    return (source, "set", (source, target, number)), (target, "wait", (source, target, number))


def unit(env, instructions, flags):
    for action, operand in instructions:
        if action == "set":
            yield flags[operand].put(1)
        elif action == "wait":
            yield flags[operand].get()
        else:
            yield env.timeout(operand)


def t0(clock=time.perf_counter):
    env = simpy.Environment()
    for core in range(CORES):
        pipes, flags = defaultdict(list), defaultdict(lambda: simpy.Store(env))
        for pipe, *instruction in program(len(range(core, TILES, CORES))):
            pipes[pipe].append(tuple(instruction))
        for instructions in pipes.values():
            env.process(unit(env, instructions, flags))
    start = clock()
    env.run()
    return clock() - start


if __name__ == "__main__":
    print(f"T0 = {t0(time.process_time):.3f} s")
