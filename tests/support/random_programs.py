"""Random kernels that also run, one call after another, on plain NumPy arrays."""

import random
from types import SimpleNamespace

import numpy as np

from npusim.dtypes import as_dtype
from npusim.isa.program import Program
from npusim.isa.views import Tensor
from npusim.lang.trace import Tracer, launch_cores

SIDE = 64
GM_TYPES = {"x": "fp32", "y": "fp32", "a": "fp16", "h": "fp16"}
NUMPY_TYPES = {"fp32": np.float32, "fp16": np.float16}


class SequentialCore:
    """The part of the kernel language that the random kernels use, done at once."""

    def __init__(self, chip, identity):
        self.chip, self.index = chip, identity.index
        self.has_cube, self.has_vector = identity.kind != "vector", identity.kind != "cube"
        buffer = SimpleNamespace(alloc=lambda shape, dtype, name: np.full(shape, np.nan, NUMPY_TYPES[dtype]))
        self.ub = self.l1 = self.l0a = self.l0b = self.l0c = buffer

    def copy(self, dst, src, atomic=None, unit_flag=0):
        dst[...] = {None: lambda _, new: new, "add": np.add, "max": np.maximum}[atomic](dst, src)

    def mmad(self, dst, a, b, accumulate, unit_flag=0):
        dst[...] = a.astype(np.float32) @ b.astype(np.float32) + (dst if accumulate else 0)

    def add(self, dst, a, b):
        dst[...] = a + b

    def max(self, dst, a, b):
        dst[...] = np.maximum(a, b)

    def fill(self, dst, value):
        dst[...] = value

    store = fill

    def load(self, src):
        return src.flat[0]

    def barrier(self, pipe):
        pass


class RandomKernel:
    """Bursts of one kind of step over many buffers, which is what uses up flag ids."""

    def __init__(self, core, gm, seed):
        self.core, self.rng = core, random.Random(seed)
        self.x, self.y, self.a, self.h = (gm[name] for name in GM_TYPES)
        self.atomics = [None, None, *(kind for kind in ("add", "max") if kind in core.chip.atomic_ops)]
        self.steps = [lambda _: core.barrier("all")] * (seed % 4 == 0)
        count = self.rng.choice([2, 4, 10])
        if core.has_vector:
            self.ub = [core.ub.alloc((16, 16), "fp32", name=f"u{n}") for n in range(count)]
            self.steps += [self.load, self.store, self.vector, self.vector, self.scalar]
        if core.has_cube:
            self.side = side = self.rng.choice([16, 64])  # only small tiles need a barrier between two mmads
            self.l1, self.l0a, self.l0b = (
                [buffer.alloc((side, side), "fp16", name=f"{name}{n}") for n in range(min(count, 8))]
                for name, buffer in (("p", core.l1), ("l", core.l0a), ("r", core.l0b))
            )
            self.weights = core.l1.alloc((side, side), "fp16", name="w")
            self.l0c = [core.l0c.alloc((side, side), "fp32", name=f"c{n}") for n in range(min(count, 8))]
            self.steps += [self.to_l1, self.to_l0, self.multiply, self.drain, self.scalar_in_gm]
            self.steps += [self.under_unit_flag] * core.chip.cube.unit_flag
        self.count = count

    def run(self):
        core, rng = self.core, self.rng
        for n in range(self.count):
            if core.has_vector:
                core.copy(self.ub[n], self.window(self.x, 16))
            if core.has_cube and n < len(self.l1):
                self.start_cube(n)
        for _ in range(rng.randint(4, 14)):
            step = rng.choice(self.steps)
            slots = range(self.count) if rng.random() < 0.6 else [rng.randrange(self.count)]
            for n in slots:
                step(n)
                if rng.random() < 0.25:
                    rng.choice(self.steps)(rng.randrange(self.count))
        for n in range(self.count if core.has_vector else 0):
            core.copy(self.window(self.y, 16), self.ub[n], atomic="add")

    def start_cube(self, n):
        if n == 0:
            self.core.copy(self.weights, self.window(self.a, self.side))
        self.core.copy(self.l1[n], self.window(self.a, self.side))
        self.core.copy(self.l0a[n], self.l1[n])
        self.core.copy(self.l0b[n], self.weights)
        self.core.mmad(self.l0c[n], self.l0a[n], self.l0b[n], False)

    def window(self, matrix, side):
        row, column = (self.rng.randrange(0, 2 * SIDE - side + 1, 8) for _ in range(2))
        return matrix[row : row + side, column : column + side]

    def rows(self):
        return self.rng.choice([slice(0, 16), slice(0, 16), slice(0, 8), slice(4, 12)])

    def load(self, n):
        rows = self.rows()
        self.core.copy(self.ub[n][rows], self.window(self.rng.choice([self.x, self.y]), 16)[rows])

    def store(self, n):
        self.core.copy(self.window(self.y, 16), self.ub[n], atomic=self.rng.choice(self.atomics))

    def vector(self, n):
        rows, other = self.rows(), self.rng.choice([self.ub[n], *self.ub[:2]])
        if self.rng.random() < 0.1:
            self.core.fill(self.ub[n][rows], 1.0)
        else:
            self.rng.choice([self.core.max, self.core.max, self.core.add])(
                self.ub[n][rows], self.ub[n][rows], other[rows]
            )

    def scalar(self, n):
        value = self.core.load(self.rng.choice([self.ub[n], self.window(self.y, 16)])[5:6, 3:4])
        action = self.rng.randrange(3)
        if action == 0:
            self.core.store(self.rng.choice([self.ub[n], self.window(self.y, 16)])[1:2, 2:3], value + 1)
        elif action == 1:
            self.core.max(self.ub[n], self.ub[n], value)

    def scalar_in_gm(self, n):
        if self.rng.random() < 0.2:
            self.core.store(self.window(self.y, 16)[:1, :1], self.core.load(self.window(self.y, 16)[1:2, :1]))

    def to_l1(self, n):
        self.core.copy(self.l1[n % 8], self.window(self.rng.choice([self.a, self.a, self.h]), self.side))

    def to_l0(self, n):
        self.core.copy(*self.rng.choice([(self.l0a[n % 8], self.l1[n % 8]), (self.l0b[n % 8], self.weights)]))

    def multiply(self, n, unit_flag=0):
        dst = self.rng.choice([self.l0c[n % 8], self.l0c[0]]) if not unit_flag else self.l0c[n % 8]
        self.core.mmad(dst, self.l0a[n % 8], self.l0b[n % 8], self.rng.random() < 0.5, unit_flag=unit_flag)

    def drain(self, n, unit_flag=0):
        chip, src = self.core.chip, self.l0c[n % 8]
        if self.core.has_vector and self.side == 16 and chip.path("l0c", "ub") and self.rng.random() < 0.7:
            self.core.copy(self.ub[n], src, unit_flag=unit_flag)
        elif chip.path("l0c", "gm"):
            target, atomic = self.rng.choice([(self.h, None), (self.y, self.rng.choice(self.atomics))])
            self.core.copy(self.window(target, self.side), src, atomic=atomic, unit_flag=unit_flag)

    def under_unit_flag(self, n):
        for _ in range(self.rng.randrange(2)):
            self.multiply(n, 2)
        self.multiply(n, 3)
        if self.rng.random() < 0.2:
            self.drain(n, self.rng.choice([0, 2]))
        self.drain(n, 3)


def random_program(chip, units, seed):
    """A traced program under automatic sync, the values that GM starts with, and those it must end with."""
    rng = np.random.default_rng(seed)
    (identity,) = cores = launch_cores(chip, units, 1)
    tensors = {
        name: Tensor(name, "gm", (2 * SIDE,) * 2, as_dtype(kind), role="input") for name, kind in GM_TYPES.items()
    }
    first = {
        name: rng.choice([-1, 0, 0, 0, 0, 1], (2 * SIDE,) * 2).astype(NUMPY_TYPES[kind])
        for name, kind in GM_TYPES.items()
    }
    launch = Tracer(chip).launch(
        "random", lambda core: RandomKernel(core, {n: t.view for n, t in tensors.items()}, seed).run(), cores
    )
    last = {name: values.copy() for name, values in first.items()}
    RandomKernel(SequentialCore(chip, identity), last, seed).run()
    return Program(list(tensors.values()), [launch]), first, last
