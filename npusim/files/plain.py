"""Values as JSON or YAML would hand them back."""

from collections.abc import Mapping
from math import isfinite
from typing import Any


def plain(value: Any, strict: bool = False) -> Any:
    """Only dicts, lists, text, numbers and None. With `strict`, an infinity or a NaN, which JSON lacks, is None."""
    if hasattr(type(value), "tolist"):  # NumPy's arrays and scalars, without waiting for its import
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item, strict) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, strict) for item in value]
    if strict and isinstance(value, float) and not isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)
