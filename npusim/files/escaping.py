"""Users' text, made harmless as a file name or a CSV cell."""

import re
from zlib import crc32

_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def safe_name(name: str) -> str:
    """A file name for a user's name that stays in its folder. Ordinary names are kept, and others stay distinct."""
    plain = re.sub(r"[^\w\-. ]", "_", name)[:60].strip(". ")
    if plain and plain == name and not _WINDOWS_DEVICES.fullmatch(plain.partition(".")[0]):
        return name
    return f"{plain.replace('.', '_')}_{crc32(name.encode(errors='replace')):08x}"


def csv_cell(value: object) -> object:
    """A value for a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
