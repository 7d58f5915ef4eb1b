"""A folder that holds one saved run. A hidden list gives the checksum of each file that npusim wrote there."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from npusim.errors import NpusimError, error, listed
from npusim.files.reading import load_npy
from npusim.files.writing import Batch, among, plain, require_writable, safe_name, write_errors

LIST = ".npusim-saved.json"
REPORTS = ("result.json", "timeline.png", "trace.json")
_PROFILES = ("OpBasicInfo", "PipeUtilization", "ArithmeticUtilization", "Memory", "L2Cache")
_NAMES_SHOWN = 5

Content = bytes | np.ndarray


class SavedFolder:
    """A folder to save into. `inputs` are the files that the run reads, which stay whoever wrote them."""

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        require_writable(path / LIST)
        self.path, self.inputs = path, inputs
        self.from_release_1 = not (path / LIST).exists() and _has_reports(path)
        self.unchanged: dict[str, str] = {}
        """The checksums of the files that are still as the last save wrote them."""
        for name, checksum in self._listed().items():
            with suppress(OSError, ValueError, TypeError):
                file = path / name
                inside = file.resolve().is_relative_to(path.resolve()) and not file.is_symlink()
                if inside and file.is_file() and checksum in (None, found := _checksum(file)):
                    self.unchanged[name] = found

    def _listed(self) -> dict[str, str | None]:
        if self.from_release_1:  # it kept no list. Its reports can be known, but any array may be a user's
            profiles = (file for name in _PROFILES for file in self.path.glob(f"profile/**/{name}.csv"))
            return dict.fromkeys((*REPORTS, *(file.relative_to(self.path).as_posix() for file in profiles)))
        with suppress(OSError, ValueError, TypeError, LookupError):
            return dict(json.loads((self.path / LIST).read_bytes())["files"])
        return {}

    def _is_input(self, name: str) -> bool:
        return among(self.path / name, self.inputs)

    def _must_stay(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and (name not in self.unchanged or self._is_input(name))

    def check(self, names: Iterable[str]) -> None:
        """Refuse before the run, if a file is in the way. One that may hold the very values to be saved can wait."""
        taken = filter(self._must_stay, names)
        self._refuse([name for name in taken if not (self.from_release_1 or self._is_input(name))])

    def _refuse(self, names: list[str]) -> None:
        if read := next(filter(self._is_input, names), None):
            message = f"writing '{self.path / read}' would replace a file that the run reads; write elsewhere"
            raise error("input", f"nothing was saved: {message}")
        if names:
            shown = listed((f"'{self.path / name}'" for name in names), _NAMES_SHOWN)
            message = f"it would replace {shown}, which you may have written or changed"
            raise error("input", f"nothing was saved: {message}. Save elsewhere, or move what is in the way")

    def save(self, contents: Iterable[tuple[str, Content]]) -> None:
        """Put these files in the place of the last run's, all together or not at all."""
        saved = {name: checksum for name, checksum in self.unchanged.items() if self._is_input(name)}
        taken = []
        with Batch() as batch:
            for name, content in contents:
                stays = self._must_stay(name)
                if stays and not _holds(self.path / name, content):
                    taken.append(name)
                elif not stays or (self.from_release_1 and not self._is_input(name)):
                    with batch.open(self.path / name, "wb") as file:
                        saved[name] = _write(file, content)
            self._refuse(taken)
            with batch.open(self.path / LIST) as file:
                json.dump({"format_version": 1, "files": saved}, file, indent=2)
        folded = {name.lower(): self.path / name for name in saved}  # some file systems ignore letter case
        for name in self.unchanged.keys() - saved.keys():
            if name.lower() not in folded or not among(self.path / name, [folded[name.lower()]]):
                self._remove(Path(name))

    def _remove(self, name: Path) -> None:
        with write_errors(self.path / name):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):  # at the first folder that is not empty
            for folder in name.parents[:-1]:
                (self.path / folder).rmdir()


def _has_reports(folder: Path) -> bool:
    with suppress(OSError):
        ours = b'"pipeline_efficiency"' in (folder / "result.json").read_bytes()
        return ours and b'"instructions_left_out"' in (folder / "trace.json").read_bytes()
    return False


def array_files(tensors: Iterable[str]) -> dict[str, str]:
    """The tensors by the names of their files."""
    files: dict[str, str] = {}
    taken: set[str] = set()
    for name in tensors:
        stem = safe_name(name)
        while stem.lower() in taken:  # some file systems ignore letter case
            stem += "_"
        taken.add(stem.lower())
        files[f"{stem}.npy"] = name
    return files


def json_file(data: Mapping[str, Any]) -> bytes:
    """Strict JSON, laid out for people."""
    return (json.dumps(plain(data, strict=True), indent=2) + "\n").encode()


def _holds(path: Path, content: Content) -> bool:
    with suppress(OSError, NpusimError):
        if isinstance(content, bytes):
            return path.is_file() and path.read_bytes() == content
        return path.is_file() and np.array_equal(load_npy(path), content, equal_nan=True)
    return False


def _write(file: IO[bytes], content: Content) -> str:
    """Returns the checksum."""
    checksum = hashlib.sha256()

    class Sink:  # given a real file, NumPy would write it in C, and lose the cause of a failure
        def write(self, chunk: bytes) -> None:
            checksum.update(chunk)
            file.write(chunk)

    if isinstance(content, bytes):
        Sink().write(content)
    else:
        np.save(Sink(), content, allow_pickle=False)
    return checksum.hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
