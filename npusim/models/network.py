"""A model as chains of library kernels on one chip. Time, values, memory and saved run files all follow from these."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from npusim.dtypes import as_dtype
from npusim.isa.layouts import ceil_div
from npusim.models.config import Architecture
from npusim.runner.runfile import Bind

BLOCK_SIZE = 128
"""Tokens in a block of the KV cache."""
GROUP_SIZE = 128
"""Weights along K that share a scale in w4a16."""
COLLECTIVES = {"all_reduce": 2, "all_gather": 1}
"""With the exchanges that each takes: a sum is scattered among the chips, and then gathered."""
HEAD = "lm_head.weight"
_LAYER = "model.layers.{layer}."


class Stored(NamedTuple):
    """A tensor of the checkpoint, of which each chip takes one of so many `parts` along `axis`."""

    name: str
    shape: tuple[int, ...]
    parts: int = 1
    axis: int = 0

    @property
    def part_shape(self) -> tuple[int, ...]:
        return tuple(ceil_div(size, self.parts) if at == self.axis else size for at, size in enumerate(self.shape))


class Weight(NamedTuple):
    """A kernel's tensor: `pieces` end to end, then transposed, which B in columns makes free.

    An integer `dtype` holds their codes, with a scale for each `group` along K. With `scales_of` that type, this is
    the tensor of those scales. A bias that is added before an all-reduce is `on_first_chip` alone.
    """

    pieces: tuple[Stored, ...]
    dtype: str
    experts: int = 0
    group: int | None = None
    scales_of: str | None = None
    on_first_chip: bool = False

    @property
    def matrix(self) -> tuple[int, ...]:
        """The shape of the joined pieces, as the checkpoint has it."""
        return sum(piece.part_shape[0] for piece in self.pieces), *self.pieces[0].part_shape[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        n, *k = self.matrix
        if self.scales_of:
            return (ceil_div(k[0], self.group), n) if self.group else (n,)
        return *[self.experts] * bool(self.experts), *k, n

    @property
    def nbytes(self) -> int:
        return as_dtype(self.dtype).nbytes(prod(self.shape))


@dataclass(frozen=True)
class Operator:
    """A launch, or a collective. Each mapping is by the kernel's own name for the tensor."""

    name: str
    kernel: str
    params: dict[str, Any]
    inputs: dict[str, Bind]
    outputs: dict[str, Bind]
    weights: dict[str, Weight] = field(default_factory=dict)

    @property
    def key(self) -> str:
        """Equal for operators that are the same launch."""
        return f"{self.kernel} {self.params}"


class Pass(NamedTuple):
    """So many `sequences` go through the model, each with new `tokens`, and with room for `context` in its cache."""

    sequences: int
    tokens: int
    context: int
    decode: bool

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def blocks(self) -> int:
        return self.sequences * ceil_div(self.context, BLOCK_SIZE)


def _operator(
    name: str,
    kernel: str,
    params: dict[str, Any],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    **weights: Weight,
) -> Operator:
    def binds(tensors: dict[str, Any]) -> dict[str, Bind]:
        return {local: Bind(tensor=each) if isinstance(each, str) else each for local, each in tensors.items()}

    return Operator(name, kernel, params, binds(inputs), binds(outputs), weights)


@dataclass(frozen=True)
class Network:
    """A model in `dtype`, with its projections under a `scheme` of quantization, and divided among `tp` chips.

    A layer takes `x` and `residual`, whose sum is the hidden state, and leaves `next_x` and `next_residual`.
    Unless the chip `samples`, the host picks the best of the logits.
    """

    model: Architecture
    dtype: str
    scheme: str | None = None
    tp: int = 1
    samples: bool = True

    @property
    def kv_parts(self) -> int:
        """With more chips than KV heads, several chips hold the same head."""
        return min(self.tp, self.model.kv_heads)

    @property
    def kv_heads(self) -> int:
        return self.model.kv_heads // self.kv_parts

    @property
    def embedding(self) -> Stored:
        return Stored("model.embed_tokens.weight", (self.model.vocabulary, self.model.hidden), self.tp)

    def kv_bytes(self, tokens: int) -> int:
        return as_dtype(self.dtype).nbytes(2 * self.model.layers * tokens * self.kv_heads * self.model.dim)

    def weights(self) -> Iterator[tuple[int, Weight]]:
        """All that a chip holds, each with its layer."""
        step = Pass(1, 1, 1, decode=True)
        layers = {sparse: self.layer(step, sparse) for sparse in map(self.model.is_sparse, range(self.model.layers))}
        for layer in range(self.model.layers):
            operators = layers[self.model.is_sparse(layer)]
            yield from ((layer, weight) for each in operators for weight in each.weights.values())
        yield from ((0, weight) for each in self.head(step) for weight in each.weights.values())
        if not self.model.tied:
            yield 0, Weight((self.embedding,), self.dtype)

    def counted(self, step: Pass) -> Iterator[tuple[Operator, int]]:
        """The operators of a pass, each with the number of its runs."""
        yield from ((each, 1) for each in self.entry(step))
        sparse = len(self.model.experts.layers) if self.model.experts else 0
        for is_sparse, count in ((False, self.model.layers - sparse), (True, sparse)):
            yield from ((each, count) for each in (self.layer(step, is_sparse) if count else ()))
        yield from ((each, 1) for each in self.head(step))

    def entry(self, step: Pass) -> list[Operator]:
        """Each chip has looked up the tokens of its part of the vocabulary."""
        return [*self._all_reduce("embedding", step.rows, "x")]

    def layer(self, step: Pass, sparse: bool) -> list[Operator]:
        first = _LAYER + "input_layernorm.weight"
        second = _LAYER + "post_attention_layernorm.weight"
        return [
            self._norm("attention_norm", first, step.rows, "x", "residual", "normed", "hidden"),
            *self._attention(step),
            *self._all_reduce("attention", step.rows, "projected"),
            self._norm("mlp_norm", second, step.rows, "projected", "hidden", "mlp_input", "next_residual"),
            *(self._experts if sparse else self._mlp)(step.rows),
            *self._all_reduce("mlp", step.rows, "next_x"),
        ]

    def head(self, step: Pass) -> list[Operator]:
        """From the last token of each sequence to `logits`, and the best of them."""
        rows, table = step.sequences, self.embedding
        output = table if self.model.tied else table._replace(name=HEAD)
        shape = [rows, self.model.vocabulary]
        gather = {"size": prod(shape), "dtype": "fp32", "ranks": self.tp}
        best = {"shape": shape, "k": 1, "dtype": "fp32"}
        return [
            self._norm("final_norm", "model.norm.weight", rows, "x", "residual", "normed", "hidden"),
            self._matmul("lm_head", rows, (output,), "normed", "logits", "fp32"),
            *[_operator("logits_all_gather", "all_gather", gather, {"x": "logits"}, {"y": "logits"})] * (self.tp > 1),
            *[_operator("sample", "top_k", best, {"x": "logits"}, {"indices": "best"})] * self.samples,
        ]

    def _attention(self, step: Pass) -> Iterator[Operator]:
        model, rows, dtype, dim = self.model, step.rows, self.dtype, self.model.dim
        heads = {"q": model.heads // self.tp, "k": self.kv_heads, "v": self.kv_heads}
        prefix, widths = _LAYER + "self_attn.", [count * dim for count in heads.values()]

        def by_head(name: str) -> Bind:
            return Bind(tensor=name, shape=(rows, heads[name[0]], dim))

        q = Stored(prefix + "q_proj.weight", (model.heads * dim, model.hidden), self.tp)
        k, v = (Stored(f"{prefix}{x}_proj.weight", (model.kv_heads * dim, model.hidden), self.kv_parts) for x in "kv")
        yield from self._linear("qkv", rows, (q, k, v), "normed", "qkv")
        parts = {"shape": [rows, sum(widths)], "sizes": widths, "dtype": dtype}
        yield _operator("split", "split", parts, {"x": "qkv"}, {"y0": "q", "y1": "k", "y2": "v"})
        for name in "qk":
            x = name
            if model.norms_heads:
                gamma, x = Weight((Stored(f"{prefix}{name}_norm.weight", (dim,)),), dtype), f"{name}_normed"
                norm = {"shape": [rows, heads[name], dim], "dtype": dtype, "eps": model.eps}
                yield _operator(f"{name}_norm", "rmsnorm", norm, {"x": by_head(name)}, {"y": x}, gamma=gamma)
            rope = {"tokens": rows, "heads": heads[name], "dim": dim, "max_positions": step.context, "dtype": dtype}
            inputs = {"x": by_head(x), "cos": "cos", "sin": "sin", "positions": "positions"}
            yield _operator(f"{name}_rope", "rope", rope, inputs, {"y": f"{name}_rotated"})

        caches = {"k_cache": "k_cache", "v_cache": "v_cache"}
        sizes = {"kv_heads": self.kv_heads, "dim": dim, "dtype": dtype}
        paged = sizes | {"blocks": step.blocks, "block_size": BLOCK_SIZE}
        inputs = {"k": "k_rotated", "v": by_head("v"), "slots": "slots", **caches}
        yield _operator("kv_append", "kv_append", {"tokens": rows, **paged}, inputs, caches)
        queries = {"batch": step.sequences, "heads": heads["q"]}
        if step.decode:
            inputs = {"q": "q_rotated", **caches, "block_table": "block_table", "lengths": "lengths"}
            params = queries | paged | {"seq_kv": step.context}
            yield _operator("attention", "paged_attention", params, inputs, {"o": "attended"})
        else:

            def heads_first(name: str, count: int) -> Bind:
                return Bind(tensor=name, shape=(step.sequences, step.tokens, count, dim), axes=[0, 2, 1, 3])

            inputs = {x: heads_first("v" if x == "v" else f"{x}_rotated", heads[x]) for x in "qkv"}
            params = queries | sizes | {"seq": step.tokens, "causal": True}
            yield _operator("attention", "flash_attention", params, inputs, {"o": heads_first("attended", heads["q"])})
        out = Stored(prefix + "o_proj.weight", (model.hidden, model.heads * dim), self.tp, axis=1)
        yield from self._linear("out", rows, (out,), Bind(tensor="attended", shape=(rows, widths[0])), "projected")

    def _mlp(self, rows: int) -> Iterator[Operator]:
        gate_up, down = self._swiglu_weights(_LAYER + "mlp.", self.model.intermediate)
        yield from self._linear("gate_up", rows, gate_up, "mlp_input", "gate_up")
        params = {"shape": [rows, 2 * self.model.intermediate // self.tp], "dtype": self.dtype}
        yield _operator("swiglu", "swiglu", params, {"x": "gate_up"}, {"y": "gated"})
        yield from self._linear("down", rows, down, "gated", "next_x")

    def _experts(self, rows: int) -> Iterator[Operator]:
        experts, hidden = self.model.experts, self.model.hidden
        assert experts
        router = Stored(_LAYER + "mlp.gate.weight", (experts.number, hidden))
        yield self._matmul("router", rows, (router,), "mlp_input", "routing", "fp32")
        stored = self._swiglu_weights(_LAYER + "mlp.experts.{expert}.", experts.width)
        gate_up, down = (Weight(pieces, self.dtype, experts.number) for pieces in stored)
        params = {"tokens": rows, "hidden": hidden, "experts": experts.number, "n": experts.width // self.tp}
        choice = {"top_k": experts.top_k, "renormalise": experts.renormalise, "dtype": self.dtype, "layout_w": "col"}
        inputs = {"x": "mlp_input", "logits": "routing"}
        yield _operator("experts", "moe", params | choice, inputs, {"y": "next_x"}, w_gate_up=gate_up, w_down=down)

    def _swiglu_weights(self, prefix: str, width: int) -> tuple[tuple[Stored, ...], tuple[Stored, ...]]:
        hidden = self.model.hidden
        gate_up = tuple(Stored(f"{prefix}{name}_proj.weight", (width, hidden), self.tp) for name in ("gate", "up"))
        return gate_up, (Stored(prefix + "down_proj.weight", (hidden, width), self.tp, axis=1),)

    def _norm(self, name: str, gamma: str, rows: int, x: str, residual: str, y: str, total: str) -> Operator:
        params = {"shape": [rows, self.model.hidden], "dtype": self.dtype, "eps": self.model.eps}
        weight = Weight((Stored(gamma, (self.model.hidden,)),), self.dtype)
        return _operator(
            name, "add_rmsnorm", params, {"x": x, "residual": residual}, {"y": y, "sum": total}, gamma=weight
        )

    def _matmul(self, name: str, rows: int, pieces: tuple[Stored, ...], a: str | Bind, c: str, out: str) -> Operator:
        weights = {"b": Weight(pieces, self.dtype)}
        k, n = weights["b"].shape
        params = {"m": rows, "n": n, "k": k, "dtype": self.dtype, "out_dtype": out, "layout_b": "col"}
        if pieces[0].name.split(".")[-2] in self.model.biases:
            summed = pieces[0].axis == 1
            biases = [Stored(each.name[:-6] + "bias", each.shape[:1], 1 if summed else each.parts) for each in pieces]
            params["bias"], weights["bias"] = True, Weight(tuple(biases), "fp32", on_first_chip=summed)
        return _operator(name, "matmul", params, {"a": a}, {"c": c}, **weights)

    def _linear(self, name: str, rows: int, pieces: tuple[Stored, ...], a: str | Bind, c: str) -> Iterator[Operator]:
        """A projection that the scheme quantizes."""
        plain = self._matmul(name, rows, pieces, a, c, self.dtype)
        if not self.scheme:
            yield plain
            return
        inputs: dict[str, Any] = {"a": a}
        params: dict[str, Any]
        if self.scheme == "w8a8":
            inputs = {"a": f"{name}_codes", "scale_a": f"{name}_scales"}
            params = {"shape": [rows, plain.params["k"]], "dtype": self.dtype, "out_dtype": "int8"}
            outputs = {"q": inputs["a"], "scale": inputs["scale_a"]}
            yield _operator(f"{name}_quantize", "quantize_per_token", params, {"x": a}, outputs)
            codes, params = Weight(pieces, "int8"), {"dtype": "int8", "scaling": "per_token"}
        else:
            codes = Weight(pieces, "int4", group=GROUP_SIZE)
            params = {"dtype_b": "int4", "scaling": "per_group", "group_size": GROUP_SIZE}
        weights = plain.weights | {"b": codes, "scale_b": codes._replace(dtype="fp32", scales_of=codes.dtype)}
        yield _operator(name, "quant_matmul", plain.params | params, inputs, {"c": c}, **weights)

    def _all_reduce(self, name: str, rows: int, x: str) -> Iterator[Operator]:
        if self.tp > 1:
            params = {"size": rows * self.model.hidden, "dtype": self.dtype, "ranks": self.tp}
            yield _operator(f"{name}_all_reduce", "all_reduce", params, {"x": x}, {"y": x})
