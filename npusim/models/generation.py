"""Greedy decoding of a checkpoint, with every kernel computed on the simulated chip."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from npusim.errors import Diagnostic, error
from npusim.isa.formats import round_to
from npusim.isa.schedule import Run, execution_order
from npusim.isa.views import Tensor
from npusim.models.checkpoint import Checkpoint
from npusim.models.estimate import plan_operator
from npusim.models.network import BLOCK_SIZE, COLLECTIVES, Operator, Pass
from npusim.models.request import Request
from npusim.runner.execution import Progress, execute
from npusim.runner.runfile import Bind
from npusim.values import Machine

Arrays = dict[str, np.ndarray]


class Generated(NamedTuple):
    """`logits` has a row for each token. The diagnostics are those of the kernels' checks."""

    tokens: list[int]
    logits: np.ndarray
    diagnostics: list[Diagnostic]


def generate(request: Request, progress: Progress | None = None) -> Generated:
    decoder, tokens, logits = _Decoder(request, progress), list[int](), []
    for _ in range(request.generate):
        found = decoder.advance(tokens[-1:] or request.tokens)
        tokens.append(int((found["best"] if request.network.samples else found["logits"].argmax()).item()))
        logits.append(found["logits"][0])
    return Generated(tokens, np.stack(logits), list(decoder.diagnostics))


class _CheckedLaunch:
    """An operator that has run once with all checks. Equal indices give equal instructions, unless values steer it."""

    def __init__(self, operator: Operator, request: Request, inputs: Arrays) -> None:
        plan = plan_operator(operator, request.chip, inputs, request.options.limits)
        record = execute(plan)
        self.launch, self.diagnostics = record.program.launches[0], record.diagnostics
        self.outputs = {local: record.tensors[local] for local in operator.outputs}
        self._indices = {local: values for local, values in inputs.items() if values.dtype == np.int32}
        self._tensors = plan.tensors
        self._own = {
            name: plan.host.values(name) for name in plan.tensors.keys() - inputs if plan.host.has_values(name)
        }

    @cached_property
    def _order(self) -> list[Run]:
        return list(execution_order(self.launch))

    def serves(self, inputs: Mapping[str, np.ndarray]) -> bool:
        return not self.launch.steered and all(np.array_equal(inputs[x], held) for x, held in self._indices.items())

    def compute(self, inputs: Arrays) -> Arrays:
        def first_values(tensor: Tensor) -> np.ndarray | None:
            return inputs.get(tensor.name, self._own.get(tensor.name))

        machine = Machine(self.launch.hardware, first_values)
        machine.run(self.launch, order=self._order)
        return {local: machine.load(self._tensors[local]) for local in self.outputs}


class _Decoder:
    """One sequence on all the chips. The host only looks up embeddings, keeps the tables and passes tensors on."""

    def __init__(self, request: Request, progress: Progress | None) -> None:
        self._request, self._network, self._progress = request, request.network, progress
        self._checkpoint = Checkpoint(request.config.parent, self._network)
        self._launches: dict[str, _CheckedLaunch] = {}
        self.diagnostics: dict[Diagnostic, None] = {}
        model, self._ranks = request.model, range(self._network.tp)
        self._length, self._context = 0, len(request.tokens) + request.generate - 1
        self._layers_done, self._layers_in_all = 0, model.layers * request.generate
        blocks = Pass(1, 1, self._context, decode=True).blocks
        angles = np.outer(np.arange(self._context), model.rope.frequencies(model.dim))
        self._tables = {"cos": self._rounded(np.cos(angles)), "sin": self._rounded(np.sin(angles))}
        self._tables["block_table"] = np.arange(blocks, dtype=np.int32)[None]
        empty = self._rounded(np.zeros((blocks, BLOCK_SIZE, self._network.kv_heads, model.dim)))
        self._caches = [[{"k_cache": empty, "v_cache": empty} for _ in self._ranks] for _ in range(model.layers)]

    def advance(self, tokens: list[int]) -> Arrays:
        """Take the prompt, or one further token. Gives the tensors of the model's head."""
        network, step = self._network, Pass(1, len(tokens), self._context, decode=self._length > 0)
        positions = np.arange(self._length, self._length + len(tokens), dtype=np.int32)
        self._length += len(tokens)
        tables = self._tables | {"positions": positions, "slots": positions, "lengths": positions[-1:] + 1}
        chips = self._run(network.entry(step), [self._embed(np.array(tokens), rank) for rank in self._ranks])
        for layer, caches in enumerate(self._caches):
            chips = [tables | cache | state for cache, state in zip(caches, chips, strict=True)]
            chips = self._run(network.layer(step, network.model.is_sparse(layer)), chips, layer)
            caches[:] = ({name: held[name] for name in ("k_cache", "v_cache")} for held in chips)
            chips = [{"x": held["next_x"], "residual": held["next_residual"]} for held in chips]
            gc.collect()  # simulated memories are large and lie in cycles, but too few to set the collector off
            self._layers_done += 1
            if self._progress:
                self._progress("generating", self._layers_done, self._layers_in_all)
        return self._run(network.head(step), [{name: rows[-1:] for name, rows in held.items()} for held in chips])[0]

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return round_to(values.astype(np.float32), self._network.dtype)

    def _embed(self, tokens: np.ndarray, rank: int) -> Arrays:
        table = self._checkpoint.part(self._network.embedding, rank)
        owners, rows = np.divmod(tokens, len(table))
        x = self._rounded(table[rows].astype(np.float32) * (owners == rank)[:, None])
        return {"x": x, "residual": np.zeros_like(x)}

    def _run(self, operators: list[Operator], chips: list[Arrays], layer: int | None = None) -> list[Arrays]:
        for operator in operators:
            inputs = [{local: _seen(held, bind) for local, bind in operator.inputs.items()} for held in chips]
            if operator.kernel in COLLECTIVES:
                results = [{"y": self._exchange(operator, [each["x"] for each in inputs])}] * len(chips)
            else:
                results = [self._launch(operator, each, rank, layer) for rank, each in enumerate(inputs)]
            for held, result in zip(chips, results, strict=True):
                for local, bind in operator.outputs.items():
                    held[bind.tensor] = result[local].transpose(np.argsort(bind.axes)) if bind.axes else result[local]
        return chips

    def _exchange(self, operator: Operator, parts: list[np.ndarray]) -> np.ndarray:
        if operator.kernel == "all_gather":
            return np.concatenate(parts, axis=1)[:, : self._network.model.vocabulary]
        return self._rounded(np.stack(parts, dtype=np.float32).sum(axis=0))

    def _launch(self, operator: Operator, inputs: Arrays, rank: int, layer: int | None) -> Arrays:
        place = operator.name + ("" if layer is None else f" of layer {layer}")
        for local, weight in operator.weights.items():
            inputs[local] = self._checkpoint.values(weight, rank, layer or 0)
        known = self._launches.get(operator.key)
        if known and known.serves(inputs):
            outputs = known.compute(inputs)
        else:
            known = self._launches[operator.key] = _CheckedLaunch(replace(operator, name=place), self._request, inputs)
            self.diagnostics |= dict.fromkeys(known.diagnostics)
            outputs = known.outputs
        if not all(np.isfinite(values).all() for values in outputs.values()):
            advice = ". If fp16 overflows, try --weights bf16" * (self._network.dtype == "fp16")
            raise error("mismatch", f"the result of {place} has an infinity or a NaN{advice}")
        return outputs


def _seen(held: Arrays, bind: Bind) -> np.ndarray:
    values = held[bind.tensor].reshape(bind.shape) if bind.shape else held[bind.tensor]
    return values.transpose(bind.axes) if bind.axes else values
