"""`npusim.model`, and its answer as data, text and a saved folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from npusim.errors import Diagnostic, counted, error, suggest
from npusim.files.documents import Document
from npusim.files.folders import Content, SavedFolder, json_file
from npusim.files.writing import plain
from npusim.hardware import Hardware
from npusim.hardware.area import area_by_part
from npusim.hardware.loading import Spec, as_spec, base_preset, changes_from, nearest_preset
from npusim.isa.formats import largest
from npusim.models.estimate import Phase, estimate
from npusim.models.network import COLLECTIVES, Operator
from npusim.models.request import Request, model_document
from npusim.report.text import Displayed, figure, paragraphs, table, yaml_value
from npusim.runner.execution import Progress
from npusim.runner.record import FORMAT_VERSION, Checked, note_on_measurements
from npusim.version import __version__

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from npusim.models.generation import Generated

_DPI = 110


def model(
    path: str | PathLike[str],
    *,
    hardware: Spec = None,
    batch: int = 1,
    prompt: int | None = None,
    context: int | None = None,
    weights: str | None = None,
    tp: int = 1,
    phase: str = "both",
    tokens: Sequence[int] | np.ndarray | None = None,
    generate: int | None = None,
    save: str | PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> "ModelResult":
    """Time the language model of a Hugging Face `config.json` or checkpoint folder. With `tokens`, run it too.

    The options are those of `npusim model`. `overrides` replaces keys, as in `{"hardware.memory.l2_size": "384MB"}`.
    The work is done in this process, unless `workers` asks for more.
    """
    sizes = {"batch": batch, "prompt": prompt, "context": context, "tp": tp}
    options = {"hardware": hardware, "weights": weights, "phase": phase, "tokens": plain(tokens), "generate": generate}
    result = answer(Request(model_document(path, sizes | options, overrides)), save, workers, progress)
    if save is not None:
        result.save(save)
    return result


def answer(
    request: Request,
    folder: str | PathLike[str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> "ModelResult":
    """A file that would be in the way of saving to `folder` is refused before the work."""
    if folder is not None:
        each_phase = [name for phase in request.phases for name in (f"{phase}.yaml", f"{phase}_roofline.png")]
        names = ["result.json", "report.txt", "operators.png", *each_phase, *["logits.npy"] * bool(request.tokens)]
        SavedFolder(Path(folder), request.files).check(names)
    generated = None
    if request.tokens:
        from npusim.models.generation import generate

        generated = generate(request, progress)
    return ModelResult(request, estimate(request, workers, progress), generated)


def sweep_point(document: Document, timing_only: bool) -> dict[str, Any]:
    """A model's answer as a row of a sweep. Its time and energy are those of its phases together."""
    result = answer(Request(document))
    runs = [(each.count, each.work) for phase in result.phases.values() for each in phase.operators]
    chip, cycles = result.hardware, sum(count * work.cycles for count, work in runs)
    area = area_by_part(chip)
    last = list(result.phases.values())[-1]
    each_token = last.energy_per_token_uj
    energy = each_token and sum(count * (work.energy_uj or 0) for count, work in runs) * last.chips
    return result.to_dict() | {
        "cycles": cycles,
        "time_us": cycles / chip.clock_mhz,
        "energy_uj": energy,
        "power_w": energy and energy * chip.clock_mhz / cycles,
        "area_mm2": area and sum(area.values()),
        "cube_utilisation": sum(count * work.cube_cycles for count, work in runs) / (chip.cube_cores * cycles),
        "hbm_bytes": sum(count * work.hbm_bytes for count, work in runs),
        "bound": last.bound,
        "columns": {
            **{f"{name}_ms": phase.time_ms for name, phase in result.phases.items()},
            "tokens_per_s": last.tokens_per_s,
            "energy_per_token_uj": each_token,
            "fits": result.memory["fits"],
        },
    }


@dataclass(eq=False, repr=False)
class ModelResult(Displayed):
    """The outcome of `npusim.model`. Printing it gives the report, and `to_dict()` what `--json` prints.

    prefill, decode   each with `time_ms`, `tokens_per_s`, `roofline_ms`, `energy_per_token_uj` and `operators`
    memory            `weights_bytes`, `kv_bytes` and `fits`, for one chip
    tokens, logits    what a checkpoint generated, or None
    """

    request: Request
    phases: dict[str, Phase]
    generated: "Generated | None"

    @property
    def hardware(self) -> Hardware:
        return self.request.chip

    @property
    def prefill(self) -> Phase | None:
        return self.phases.get("prefill")

    @property
    def decode(self) -> Phase | None:
        return self.phases.get("decode")

    @property
    def tokens(self) -> list[int] | None:
        return self.generated.tokens if self.generated else None

    @property
    def logits(self) -> np.ndarray | None:
        return self.generated.logits if self.generated else None

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return self.generated.diagnostics if self.generated else []

    @property
    def failed(self) -> bool:
        return any(each.severity == "error" for each in self.diagnostics)

    @cached_property
    def memory(self) -> dict[str, Any]:
        """`fits` is None if the chip's file does not give the size of its HBM."""
        request, size = self.request, self.hardware.memory.hbm_size
        weights = sum(weight.nbytes for _, weight in request.network.weights())
        cache = request.network.kv_bytes(request.options.batch * request.longest)
        fits = None if size is None else weights + cache <= size
        return {"weights_bytes": weights, "kv_bytes": cache, "hbm_size": size, "fits": fits}

    @cached_property
    def hardware_changes(self) -> dict[str, Any]:
        base = base_preset(self.request.options.hardware, self.request.document) or nearest_preset(self.hardware)
        return changes_from(base, self.hardware)

    @property
    def measured(self) -> bool:
        return self.hardware.measured

    @property
    def notes(self) -> list[str]:
        notes = ["this is device time: a host's scheduling, and the gaps between its launches, come on top"]
        if self.request.model.experts:
            notes.append("the times assume that each token picks its experts at random, all equally likely")
        if self.prefill and (passes := sum(runs for _, runs in self.request.passes("prefill"))) > 1:
            notes.append(f"the prompts are taken in {passes} passes, as a serving engine would")
        if self.measured and not all(phase.time_range_ms for phase in self.phases.values()):
            notes.append(f"{self.hardware.name} has no time_range for a model, so the error of its time is not known")
        used = {words: None for phase in self.phases.values() for each in phase.operators for words in each.unmeasured}
        return [*notes, *self.request.notes, *note_on_measurements(self.hardware, used)]

    def to_dict(self) -> dict[str, Any]:
        request, ran = self.request, bool(self.generated)
        return plain(
            {
                "format_version": FORMAT_VERSION,
                "version": __version__,
                "model": request.name,
                "family": request.model.family,
                "hardware": self.hardware.name,
                "hardware_changes": self.hardware_changes,
                "measured": self.measured,
                "batch": request.options.batch,
                "prompt": request.prompt,
                "context": request.context,
                "weights": request.network.scheme or request.network.dtype,
                "tp": request.options.tp,
                "prefill": self.prefill and self.prefill.to_dict(),
                "decode": self.decode and self.decode.to_dict(),
                "memory": self.memory,
                "tokens": self.tokens,
                "checked": Checked(hazards=ran, outputs=[], unchecked=["logits"], random_inputs=[]),
                "diagnostics": [asdict(each) for each in self.diagnostics],
                "notes": self.notes,
            },
            strict=True,
        )

    def summary(self) -> str:
        request, network = self.request, self.request.network
        kind = f"{request.model.family}, {counted(request.model.layers, 'layer')}, {network.scheme or network.dtype}"
        changes = ", ".join(f"{key}={yaml_value(value)}" for key, value in self.hardware_changes.items())
        head = [f"{request.name} ({kind}) {self._setting()}", *[f"with {changes}"] * bool(changes)]
        titles = {
            "prefill": f"first token, after a prompt of {request.prompt:,}",
            "decode": f"each further token, with {request.context:,} cached",
        }
        totals = [["", "ms", "roofline ms", "tokens/s", "mJ/token", "bound"]]
        for name, phase in self.phases.items():
            energy = figure(phase.energy_per_token_uj / 1000) if phase.energy_per_token_uj else "-"
            times = map(figure, (phase.time_ms, phase.roofline_ms, phase.tokens_per_s))
            totals.append([titles[name], *times, energy, phase.bound])
        ending = [*map(str, self.diagnostics), *(f"note: {note}" for note in self.notes)]
        verdict = "see the warnings below" if self.diagnostics else "no hazard was found"
        verdict = "a kernel's check failed" if self.failed else verdict
        tokens = [f"generated {','.join(map(str, self.tokens))}; {verdict}"] if self.tokens else []
        operators = [_operator_table(name, phase) for name, phase in self.phases.items()]
        verdicts = [self._memory_line(), *self._likely_lines(), *tokens]
        return paragraphs([head, table(totals, "<>>>><"), verdicts, *operators, ending])

    def _likely_lines(self) -> Iterator[str]:
        for name, phase in self.phases.items():
            if ends := phase.time_range_ms:
                yield f"with the vendor's library, {name} likely takes {' to '.join(map(figure, ends))} ms"

    def _setting(self) -> str:
        options, chip = self.request.options, self.hardware
        chips = f"{options.tp} × " * (options.tp > 1) + chip.name + " (unmeasured)" * (not chip.measured)
        return f"on {chips}, batch {options.batch:,}"

    def _memory_line(self) -> str:
        memory = self.memory
        line = (
            f"memory of a chip: {_size(memory['weights_bytes'])} of weights and {_size(memory['kv_bytes'])} of KV cache"
        )
        if memory["fits"] is None:
            return f"{line}; {self.hardware.name} has no memory.hbm_size"
        return f"{line} {'fit' if memory['fits'] else 'DO NOT FIT'} in {_size(memory['hbm_size'])} of HBM"

    def plot(self, phase: str | None = None, ax: "Axes | None" = None) -> "Figure":
        """Each operator's time beside its roofline, in the colour of what bounds it. Given axes take one phase."""
        from npusim.models.picture import plot_operators

        names = list(self.phases) if phase is None and ax is None else [self._phase(phase)]
        return plot_operators({name: self.phases[name] for name in names}, self.request.name, self._setting(), ax)

    def roofline(self, phase: str | None = None, ax: "Axes | None" = None) -> "Figure":
        """A point for each kernel of a phase, by default the last."""
        from npusim.models.picture import plot_kernels

        return plot_kernels(self.phases[name := self._phase(phase)], name, self.hardware, ax)

    def _phase(self, name: str | None) -> str:
        if name is not None and name not in self.phases:
            raise error("input", f"this result has no phase '{name}'. {suggest(name, self.phases)}")
        return name or list(self.phases)[-1]

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the report, its pictures, a layer of each phase as a run file, and any logits."""
        SavedFolder(Path(folder), self.request.files).save(self._contents())

    def _contents(self) -> Iterator[tuple[str, Content]]:
        from npusim.report.pictures import render

        yield "result.json", json_file(self.to_dict())
        yield "report.txt", f"{self.summary()}\n".encode(errors="replace")
        yield "operators.png", render(self.plot(), dpi=_DPI)
        for name in self.phases:
            yield f"{name}_roofline.png", render(self.roofline(name), dpi=_DPI)
            step, _ = next(self.request.passes(name))
            layer = self.request.network.layer(step, sparse=bool(self.request.model.experts))
            text = yaml.safe_dump(
                plain(_run_file(layer, self.hardware)), sort_keys=False, default_flow_style=None, width=120
            )
            yield f"{name}.yaml", f"# One layer of {name} on one chip, with random weights.\n{text}".encode()
        if self.logits is not None:
            yield "logits.npy", self.logits


def _operator_table(name: str, phase: Phase) -> list[str]:
    rows = [[name, "kernel", "count", "µs each", "roofline", "share", "bound"]]
    for each in phase.operators:
        share = f"{each.count * each.time_us / phase.time_ms / 1000:.1%}"
        times = f"{each.time_us:,.1f}", f"{each.roofline_us:,.1f}"
        rows.append([f"  {each.name}", each.kernel, f"{each.count:,}", *times, share, each.work.bound])
    return table(rows, "<<>>>><")


def _size(nbytes: int) -> str:
    power = min(3, max(1, (nbytes.bit_length() - 1) // 10))
    return f"{figure(nbytes / 1024**power)} {' KMG'[power]}B"


def _run_file(layer: list[Operator], chip: Hardware) -> dict[str, Any]:
    """A layer without its collectives. Its matrices are scaled so that the values stay near 1."""
    tensors, steps = dict[str, dict[str, Any]](), []
    for each in (each for each in layer if each.kernel not in COLLECTIVES):
        binds = {local: bind.model_dump(exclude_none=True) for local, bind in (each.inputs | each.outputs).items()}
        bind = {local: keys if len(keys) > 1 else keys["tensor"] for local, keys in binds.items()}
        local = "scale_b" if "scale_b" in each.weights else "b"
        if weight := each.weights.get(local):
            scale = each.params["k"] ** -0.5 / (largest(weight.scales_of) if weight.scales_of else 1)
            bind[local] = name = f"{each.name}_{'weight_scales' if weight.scales_of else 'weights'}"
            tensors[name] = {
                "shape": weight.shape,
                "dtype": weight.dtype,
                "layout": "row" if weight.scales_of else "col",
            }
            tensors[name] |= {"init": "random", "scale": float(f"{scale:.2g}"), "weight": True}
        steps.append({"name": each.name, "kernel": each.kernel, "params": each.params, "bind": bind})
    return {"hardware": as_spec(chip), "l2": "running", "tensors": tensors, "steps": steps}
