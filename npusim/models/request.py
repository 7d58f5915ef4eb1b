"""What is asked of a model: the options, checked against the model and the chip."""

from collections.abc import Iterator, Mapping
from os import PathLike
from os.path import abspath
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from npusim.errors import Site, counted, error
from npusim.files.documents import Document
from npusim.files.schema import Count, Model, describe, validate
from npusim.hardware import DEFAULT_PRESET, load_hardware
from npusim.isa.layouts import ceil_div
from npusim.models.config import find_config, read_config
from npusim.models.network import Network, Pass
from npusim.runner.paths import files_of
from npusim.runner.runfile import Limits
from npusim.runner.sources import load_document

PHASES = ("prefill", "decode")
DEFAULT_PROMPT = 512
PASS_TOKENS = 8192
"""As in a serving engine, the prompts of a large batch are taken in passes of about so many tokens."""
Length = Annotated[Count, Field(le=2**24)]


class Options(Model):
    model: Any
    hardware: Any = DEFAULT_PRESET
    batch: Annotated[Count, Field(le=2**16)] = 1
    prompt: Length | None = None
    context: Length | None = None
    weights: Literal["w8a8", "w4a16", "fp16", "bf16"] | None = None
    tp: Annotated[Count, Field(le=1024)] = 1
    phase: Literal["prefill", "decode", "both"] = "both"
    tokens: list[int] | None = Field(None, min_length=1)
    generate: Length | None = None
    limits: Limits = Field(default_factory=Limits)


def model_document(
    path: str | PathLike[str], options: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Document:
    """The keys of `Options`, as a sweep varies them. Options of None are left out."""
    if not isinstance(path, str | PathLike):
        raise error("input", f"a model is the path of a config.json or of its folder, not {describe(path)}")
    document = Document({"model": str(find_config(path)), "hardware": DEFAULT_PRESET}, lines=Site(Path(path).name, 0))
    for key, value in options.items():
        document = document if value is None else document.override(key, value, "option")
    return load_document(document, overrides)


class Request:
    """`notes` says what was decided on the user's behalf."""

    def __init__(self, document: Document) -> None:
        self.document, self.notes = document, list[str]()
        self.options = options = validate(Options, document.data, document.where)
        self.config = find_config(document.folder / str(options.model))
        self.model = read_config(self.config)
        self.chip = load_hardware(options.hardware, document, ("hardware",))
        self.tokens = options.tokens or []
        self.generate = (options.generate or 1) * bool(self.tokens)
        self.prompt = options.prompt or len(self.tokens) or min(DEFAULT_PROMPT, options.context or DEFAULT_PROMPT)
        self.context = options.context or self.prompt
        self.phases = PHASES if options.phase == "both" else (options.phase,)
        self.longest = max(self.prompt * ("prefill" in self.phases), self.context * ("decode" in self.phases))
        self._check_tokens()
        self._check_quantization()
        self._check_length(max(self.longest, len(self.tokens) + self.generate - 1))
        self._check_division()
        self.network = Network(self.model, self._dtype(), self._scheme(), options.tp, self._samples())

    @property
    def name(self) -> str:
        """Hugging Face's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`."""
        if self.config.name != "config.json":
            return self.config.stem
        folder = Path(abspath(self.config)).parent
        return folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name

    @property
    def files(self) -> list[Path]:
        """The model's config, and the chip's files."""
        return [self.config, *files_of(self.document)]

    def passes(self, phase: str) -> Iterator[tuple[Pass, int]]:
        """Each distinct pass of a phase, and how often it runs. The largest comes first."""
        batch = self.options.batch
        if phase == "decode":
            yield Pass(batch, 1, self.context, decode=True), 1
            return
        count = ceil_div(batch, max(1, PASS_TOKENS // self.prompt))
        size, larger = divmod(batch, count)
        for sequences, runs in ((size + 1, larger), (size, count - larger)):
            if runs:
                yield Pass(sequences, self.prompt, self.prompt, decode=False), runs

    def _check_tokens(self) -> None:
        if self.options.generate and not self.tokens:
            raise self.document.error("give the ids of a prompt too, as in --tokens 1,2,3", "generate")
        for token in self.tokens:
            if not 0 <= token < self.model.vocabulary:
                message = f"token {token} is outside the vocabulary, whose ids are 0 to {self.model.vocabulary - 1}"
                raise self.model.source.error(message, "vocab_size")

    def _check_quantization(self) -> None:
        if not (key := self.model.quantized_by):
            return
        if self.tokens or not self.options.weights:
            advice = "--tokens needs the unquantized checkpoint"
            advice = advice if self.tokens else "To time the model in a like scheme, add --weights w8a8 or w4a16"
            raise self.model.source.error(f"{key} is set, which npusim does not model. {advice}", key)
        self.notes.append(f"the weights are timed as {self.options.weights}, whatever {key} says")

    def _check_length(self, length: int) -> None:
        model = self.model
        if model.window and length > model.window:
            message = (
                f"sliding_window is {model.window}, which npusim does not model, so it cannot take {length} tokens"
            )
            raise model.source.error(message, "sliding_window")
        if model.max_positions and length > model.max_positions:
            self.notes.append(f"{length:,} tokens are more than max_position_embeddings, {model.max_positions:,}")

    def _check_division(self) -> None:
        model, tp = self.model, self.options.tp
        sizes = {"num_attention_heads": model.heads}
        if tp % model.kv_heads:
            sizes["num_key_value_heads"] = model.kv_heads
        if not all(map(model.is_sparse, range(model.layers))):
            sizes["intermediate_size"] = model.intermediate
        if model.experts:
            sizes["moe_" * (model.family != "mixtral") + "intermediate_size"] = model.experts.width
        for key, size in sizes.items():
            if size % tp:
                raise model.source.error(f"--tp {tp} does not divide {key}, which is {size}", key)
        if tp > 1 and not self.chip.link.gbps:
            self.notes.append(
                f"{self.chip.name} has no link.gbps, so the links of its {counted(tp, 'chip')} are unlimited"
            )

    def _dtype(self) -> str:
        asked, stored = self.options.weights, self.model.dtype
        if asked in ("fp16", "bf16"):
            return asked
        if stored == "fp32":
            self.notes.append("this fp32 model runs in fp16, as it would be served")
        elif stored not in self.chip.cube.k_per_cycle:
            self.notes.append(f"this {stored} model runs in fp16, since {self.chip.name} has no {stored}")
        else:
            return stored
        return "fp16"

    def _samples(self) -> bool:
        if not (sorts := "sort" in self.chip.vector.ops):
            self.notes.append(f"{self.chip.name} has no vector sort, so the host picks each token from the logits")
        return sorts

    def _scheme(self) -> str | None:
        scheme = self.options.weights if self.options.weights in ("w8a8", "w4a16") else None
        if scheme and self.model.experts:
            message = f"the moe kernel takes only fp16 and bf16, so experts cannot be {scheme}"
            raise self.document.error(message, "weights")
        return scheme
