"""Hints for the exceptions that follow from writing a kernel as if it were NumPy."""

from npusim.errors import suggest
from npusim.isa.views import View
from npusim.lang.core import Core

_VIEWS = (
    "A view is a place on the chip, and holds no values while the kernel's Python runs. "
    "Work on it with the core's calls, such as core.add(dst, a, b), core.fill(dst, 0) or core.copy(dst, src)."
)


def hint(failure: BaseException) -> str | None:
    """Worked out afterwards, so that the language's own calls pay nothing for it."""
    if isinstance(failure, AttributeError):
        if isinstance(failure.obj, Core):
            return suggest(failure.name, (name for name in dir(failure.obj) if not name.startswith("_")))
        return _VIEWS if isinstance(failure.obj, View) else None
    names_a_view = f"'{View.__name__}'" in str(failure) or f"type {View.__name__} " in str(failure)
    return _VIEWS if isinstance(failure, TypeError) and names_a_view else None
