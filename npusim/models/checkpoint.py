"""The safetensors files of a checkpoint, and each weight in the form that its kernel takes. No file is run as code."""

import re
from collections.abc import Iterable
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16, in which most checkpoints are stored.
import numpy as np
from safetensors import SafetensorError, safe_open

from npusim.errors import NpusimError, Site, error
from npusim.files.reading import open_input
from npusim.isa.formats import largest
from npusim.models.config import Architecture, read_json
from npusim.models.network import HEAD, Network, Stored, Weight

_FLOATS = ("BF16", "F16", "F32", "F64")
_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
"""Version 5 of transformers can save all the experts of a layer as two tensors."""


class _Entry(NamedTuple):
    """A tensor of a file, or the `part` of one that belongs to an expert."""

    path: Path
    file: Any
    name: str
    shape: tuple[int, ...]
    part: tuple[slice, ...] = ()

    def require_floats(self) -> None:
        if (stored := self.file.get_slice(self.name).get_dtype()) not in _FLOATS:
            raise self.refuse(f"is {stored}, and npusim reads only {', '.join(_FLOATS)}")

    def read(self) -> np.ndarray:
        self.require_floats()
        return self.file.get_slice(self.name)[self.part][0] if self.part else self.file.get_tensor(self.name)

    def refuse(self, problem: str) -> NpusimError:
        return error("input", f"tensor '{self.name}' {problem}", self.path.name)


class Checkpoint:
    """Opening it checks the name, type and shape of every tensor. Values are read when they are asked for."""

    def __init__(self, folder: Path, network: Network) -> None:
        self._tp, self._entries = network.tp, dict[str, _Entry]()
        self._listing, shards = _shards(folder)
        for path in shards:
            self._add(path)
        head = self._entries.pop(HEAD, None) if network.model.tied else None
        table = self._entries.setdefault(network.embedding.name, head) if head else None
        self._check(network.model, network.weights())
        if head and table and head is not table and not np.array_equal(head.read(), table.read()):
            # Version 4 of transformers would use the embedding, and version 5 the head.
            raise head.refuse(f"differs from '{table.name}', but config.json has tie_word_embeddings")

    def _add(self, path: Path) -> None:
        with open_input(path, Site(str(self._listing), 0)):
            try:
                file = safe_open(path, "numpy")
            except SafetensorError as failure:
                raise error("input", f"'{path}' is damaged or cut short ({failure}). Download it again") from None
        for name in file.keys():  # noqa: SIM118
            entry = _Entry(path, file, name, tuple(file.get_slice(name).get_shape()))
            for theirs, ours in _MIXTRAL.items():
                name = name.replace(theirs, ours)
            if name in self._entries:
                raise entry.refuse(f"is in {self._entries[name].path.name} too")
            if (stacked := _STACKED.fullmatch(name)) and len(entry.shape) == 3:
                (experts, rows, columns), kinds = entry.shape, stacked[2].split("_")
                rows //= len(kinds)
                for expert, at in np.ndindex(experts, len(kinds)):
                    part = slice(expert, expert + 1), slice(at * rows, at * rows + rows)
                    own = entry._replace(shape=(rows, columns), part=part)
                    self._entries[f"{stacked[1]}.{expert}.{kinds[at]}_proj.weight"] = own
            else:
                self._entries[name] = entry

    def _check(self, model: Architecture, weights: Iterable[tuple[int, Weight]]) -> None:
        wanted = {
            piece.name.format(layer=layer, expert=expert): piece.shape
            for layer, weight in weights
            for piece in weight.pieces
            for expert in range(weight.experts or 1)
        }
        for name, shape in wanted.items():
            if not (entry := self._entries.get(name)):
                for theirs, ours in _MIXTRAL.items() if model.family == "mixtral" else ():
                    name = name.replace(ours, theirs)
                raise error("input", f"tensor '{name}' is missing", self._listing.name)
            if entry.shape != shape:
                raise entry.refuse(f"has shape {list(entry.shape)}, but config.json calls for {list(shape)}")
            entry.require_floats()
        for name in sorted(self._entries.keys() - wanted.keys()):
            if not name.endswith(".inv_freq"):
                raise self._entries[name].refuse("has no place in the model that config.json describes")

    def part(self, stored: Stored, rank: int, layer: int = 0, expert: int = 0) -> np.ndarray:
        """A chip's part of a tensor, in the file's own type. The last part of a vocabulary is padded with zeros."""
        whole = self._entries[stored.name.format(layer=layer, expert=expert)].read()
        size = stored.part_shape[stored.axis]
        first = rank * stored.parts // self._tp * size
        own = whole[first : first + size] if stored.axis == 0 else whole[:, first : first + size]
        return own if own.shape == stored.part_shape else np.pad(own, [(0, size - len(own)), (0, 0)])

    def values(self, weight: Weight, rank: int, layer: int) -> np.ndarray:
        """Quantization is symmetric, to the nearest code, with scales from the largest magnitudes."""
        joined = np.empty((weight.experts or 1, *weight.matrix), np.float32)
        for expert, matrix in enumerate(joined):
            np.concatenate([self.part(piece, rank, layer, expert) for piece in weight.pieces], out=matrix)
        if weight.experts:
            return joined.swapaxes(1, 2)
        (values,), codes = joined, weight.scales_of or weight.dtype
        if weight.on_first_chip and rank:
            return np.zeros_like(values)
        if not codes.startswith("int"):
            return values.T
        depth, limit = values.shape[1], np.float32(largest(codes))
        group = weight.group or depth
        scales = np.maximum(np.maximum.reduceat(np.abs(values), np.arange(0, depth, group), axis=1) / limit, 1e-30)
        if weight.scales_of:
            return scales.T.reshape(weight.shape)
        return np.rint(values / scales.repeat(group, axis=1)[:, :depth]).astype(np.int8).T


def _shards(folder: Path) -> tuple[Path, list[Path]]:
    """The file that lists the tensors, and those that hold them."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if isfile(single):
        return single, [single]
    if not isfile(index):
        pickled = any(file.suffix in (".bin", ".pt", ".pth") for file in folder.iterdir())
        advice = ". Weights that torch pickled are not read, since loading them can run code" * pickled
        raise error("input", f"--tokens needs weights, but '{folder}' has no {single.name} or {index.name}{advice}")
    listing = read_json(index)
    places = listing.data.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise listing.error("weight_map must give the name of a file for each tensor", "weight_map")
    for tensor, name in places.items():
        if Path(name).name != name:
            raise listing.error(f"the shard '{name}' must lie in the checkpoint's own folder", "weight_map", tensor)
    return index, [folder / name for name in dict.fromkeys(places.values())]
