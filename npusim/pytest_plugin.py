"""The `cycle_baseline` fixture. pytest loads this in every project, so it imports nothing more until it is used."""

from collections.abc import Callable
from itertools import count
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("npusim").addoption(
        "--update-cycles", action="store_true", help="write the files that the cycle_baseline fixture compares with"
    )


@pytest.fixture
def cycle_baseline(request: pytest.FixtureRequest) -> Callable[..., float]:
    """`cycle_baseline(result, tolerance=0.02)` fails if an npusim run is slower than its file in `baselines/`.

    It returns the share by which the run is slower. `pytest --update-cycles` writes the files.
    """
    from npusim.files.writing import atomic_write, safe_name
    from npusim.report.baseline import DEFAULT_TOLERANCE, Baseline, Regression, as_tolerance

    test = request.node.nodeid.partition("::")[2].replace("::", ".").replace("[", "-").removesuffix("]")
    calls = count(1)

    def check(result: Any, tolerance: str | float = DEFAULT_TOLERANCE) -> float:
        __tracebackhide__ = True
        allowed, now, call = as_tolerance(tolerance), Baseline.of(result), next(calls)
        name = f"{request.path.stem}.{safe_name(test)}{f'.{call}' * (call > 1)}.json"
        path = request.path.parent / "baselines" / name
        if result.failed:
            pytest.fail("\n".join(["the run has errors, so its cycles mean nothing:", *map(str, result.diagnostics)]))
        if request.config.getoption("update_cycles"):
            with atomic_write(path) as file:
                file.write(now.text())
        elif not path.exists():
            pytest.fail(f"there is no baseline {path}. Write it with: pytest --update-cycles")
        regression = Regression(Baseline.read(path), now, allowed)
        if not regression.passed:
            pytest.fail(f"{regression}\n\nIf that is meant, run: pytest --update-cycles")
        return regression.change

    return check
