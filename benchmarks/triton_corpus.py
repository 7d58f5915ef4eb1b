"""Run other people's Triton kernels, unchanged, under their own tests, and count those that give the right values.

    python benchmarks/triton_corpus.py KERNELS TESTS... [--package-root DIR]

KERNELS is the folder whose `@triton.jit` functions are counted, and TESTS are pytest files or plain scripts. A kernel
passes if a test that launched it, or called it, passed with no error from npusim. Each test function runs with its
smallest cases. Each file runs in a forked process, so that torch is imported once.
"""

import argparse
import ast
import json
import os
import runpy
import signal
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import pytest
import torch

from npusim.frontends.triton.jit import JitFunction
from npusim.frontends.triton.modules import Inert, stand_in
from npusim.frontends.triton.source import lazy_module
from npusim.triton import simulate


class AbsentPackages(MetaPathFinder, Loader):
    """vLLM is not needed to run a kernel, so its modules are empty, and so is each `__init__.py` of the corpus."""

    HOST_ONLY = tuple(f"vllm_ascend.{name}" for name in ("utils", "ascend_", "sample.sampler"))

    def find_spec(self, name, path, target=None):
        top = name.partition(".")[0]
        if top == "vllm_ascend" and (found := PathFinder.find_spec(name, path)):
            if name.startswith("vllm_ascend.spec_decode."):  # tests take only a constant or two from these
                return ModuleSpec(name, self, loader_state=found.origin)
            if found.submodule_search_locations is None and not name.startswith(self.HOST_ONLY):
                return None
            spec = ModuleSpec(name, self, is_package=True)
            spec.submodule_search_locations = list(found.submodule_search_locations or [])
            return spec
        return ModuleSpec(name, self, is_package=True) if top == "vllm" else None

    def exec_module(self, module):
        if file := module.__spec__.loader_state:
            module.__getattr__ = partial(getattr, lazy_module(Path(file)))
        elif not module.__path__:
            module.__class__ = EmptyModule


class EmptyModule(ModuleType):
    KNOWN: ClassVar = {
        "PAD_SLOT_ID": -1,
        "get_tp_group": lambda: SimpleNamespace(rank_in_group=0),
        "PLACEHOLDER_TOKEN_ID": -1,
    }

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self.KNOWN:
            return self.KNOWN[name]
        if name in vars(stand_in(self.__name__)):
            return getattr(stand_in(self.__name__), name)
        return EmptyClass(name, (), {}) if name[0].isupper() and not name.isupper() else Inert()


class EmptyClass(type):
    def __getattr__(cls, name):
        return getattr(Inert(), name)


def size_of(value):
    if isinstance(value, tuple | list):
        return sum(map(size_of, value))
    return abs(value).bit_length() if type(value) is int else 0


class Recorder:
    """A pytest plugin that writes a line for each test: its outcome, and the kernels that it ran."""

    def __init__(self, log, cases, seconds):
        self.log, self.cases, self.seconds = log, cases, seconds
        self.kernels, self.errors, self.warnings = set(), [], []

    def launched(self, result):
        for each in result.diagnostics:
            (self.errors if each.severity == "error" else self.warnings).append(str(each))

    def start(self):
        self.kernels, self.errors, self.warnings = set(), [], []
        signal.setitimer(signal.ITIMER_PROF, self.seconds)

    def finish(self, name, failure):
        signal.setitimer(signal.ITIMER_PROF, 0)
        line = {"test": name, "failure": failure, "errors": self.errors[:3], "warnings": self.warnings[:3]}
        print(json.dumps(line | {"kernels": sorted(self.kernels)}), file=self.log, flush=True)

    def pytest_collection_modifyitems(self, items):
        cases = defaultdict(list)
        for item in items:
            cases[item.originalname].append(item)

        def size(item):
            return size_of(list(item.callspec.params.values())) if hasattr(item, "callspec") else 0

        items[:] = [item for group in cases.values() for item in sorted(group, key=size)[: self.cases]]

    def pytest_collectreport(self, report):
        if report.failed:
            self.finish(report.nodeid, report.longreprtext[-400:])

    def pytest_runtest_setup(self):
        self.start()

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or report.failed:
            self.finish(report.nodeid, None if report.passed else report.longreprtext[-600:])


def out_of_time(*_):
    pytest.fail("too large for this benchmark's time limit")


def run_file(path, args, log):
    recorder, compiled = Recorder(log, args.cases, args.seconds), JitFunction.compiled.func

    def noting(function):
        recorder.kernels.add(f"{Path(function.site.file).resolve()}:{function.name}")
        if "kept" not in vars(function):
            function.kept = compiled(function)
        return function.kept

    JitFunction.compiled = property(noting)
    signal.signal(signal.SIGPROF, out_of_time)
    sys.path[:0] = [str(path.parent), *args.package_root]
    sys.meta_path.insert(0, AbsentPackages())
    torch.manual_seed(0)
    with simulate(args.hardware, on_launch=recorder.launched):
        for name in args.imports:
            import_module(name)
        if path.name.startswith("test_"):
            options = ["-q", "--noconftest", "--assert=plain", "--tb=short", "-p", "no:cacheprovider", "-c", os.devnull]
            pytest.main([str(path), *options, "--rootdir", str(path.parent)], plugins=[recorder])
            return
        recorder.start()
        try:
            runpy.run_path(str(path), run_name="__main__")
            recorder.finish(path.name, None)
        except BaseException as failure:
            recorder.finish(path.name, f"{type(failure).__name__}: {failure}"[:600])


def kernels_in(folder):
    for path in sorted(folder.resolve().rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(d) for d in node.decorator_list):
                yield f"{path}:{node.name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", type=Path)
    parser.add_argument("tests", type=Path, nargs="*")
    parser.add_argument("--package-root", action="append", default=[], help="a folder to import from")
    parser.add_argument("--imports", nargs="*", default=[], help="modules to import first, which register operators")
    parser.add_argument("--hardware", default="ascend910b2")
    parser.add_argument("--cases", type=int, default=1, help="for each test function")
    parser.add_argument("--seconds", type=float, default=20, help="of CPU, for each test")
    parser.add_argument("--log", type=Path, default=Path("triton_corpus.jsonl"), help="runs add to it; the last counts")
    args = parser.parse_args()
    sys.dont_write_bytecode = True
    with args.log.open("a") as log:
        for path in args.tests:
            if not (child := os.fork()):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                run_file(path.resolve(), args, log)
                os._exit(0)
            os.waitpid(child, 0)
    tests = {line["test"]: line for line in map(json.loads, args.log.read_text().splitlines())}.values()
    kernels, passed = list(kernels_in(args.kernels)), 0
    for kernel in kernels:
        reasons = [test["failure"] or "".join(test["errors"][:1]) for test in tests if kernel in test["kernels"]]
        passed += "" in reasons
        if "" not in reasons:
            reason = reasons[0].strip().splitlines()[-1][:150] if reasons else "no test that runs here reaches it"
            print(f"{os.path.relpath(kernel, args.kernels)}: {reason}")
    print(f"{passed} of {len(kernels)} kernels pass")


if __name__ == "__main__":
    main()
