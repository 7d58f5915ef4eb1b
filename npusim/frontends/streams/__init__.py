"""Hand-written instruction streams, and the dump that writes a launch as one."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Literal

from pydantic import Field

from npusim.frontends.args import CommonKeys, TensorEntry


class Keys(CommonKeys):
    tensors: dict[str, TensorEntry] | None = None
    streams: dict[str, Any] | None = Field(None, description="Instructions for each core, in place of a kernel")
    rules: Literal["ascendc"] | None = Field(None, description="Check the streams as that language's kernels are")


def operand_names(streams: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each key of each line, with the names that its tensor could have, since a name may hold dots."""
    for lines in streams.values():
        for line in lines if isinstance(lines, list | tuple) else ():
            for key, value in line.items() if isinstance(line, Mapping) else ():
                if isinstance(text := value.get("tensor") if isinstance(value, Mapping) else value, str):
                    starts = accumulate(text.partition("[")[0].split("."), lambda head, part: f"{head}.{part}")
                    yield key, [text, *(name.strip() for name in (text, *starts))]
