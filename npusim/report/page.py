"""The HTML report: one file, with any error and then the answer first, and a timeline that is linked to the source."""

from base64 import b64encode
from collections.abc import Collection, Sequence
from hashlib import sha256
from pathlib import Path

from npusim.analysis.explanation import Explanation
from npusim.analysis.hangs import Hang
from npusim.analysis.metrics import first_issue
from npusim.analysis.sensitivity import Sensitivity
from npusim.errors import Diagnostic, Spot, counted, spots_of
from npusim.isa.program import Program
from npusim.lang.source import MAX_CALLERS
from npusim.report import explanation as words
from npusim.report.chart import Chart
from npusim.report.lanes import last_core
from npusim.report.listing import listing
from npusim.report.markup import Content, Html, Places, tag
from npusim.report.summary import likely_range, notes, title, verdict
from npusim.report.text import Table, yaml_value
from npusim.runner.record import Record
from npusim.timing import Timing

_POLICY = "default-src 'none'; script-src 'sha256-{}'; style-src 'unsafe-inline'; form-action 'none'; base-uri 'none'"
"""The page holds the kernel's source, so the browser is told to let it fetch and post nothing, and run one script."""
_MOST_TENSORS = 8
_OPEN_ERRORS = 2


def page(why: Explanation, sensitivity: Sequence[Sensitivity] = ()) -> str:
    record = why.record
    places = _places(record.program)
    chart = Chart(record.timing, places)
    errors = [each for each in record.diagnostics if each.severity == "error"]
    top = [_errors(errors, places, chart), _answer(why, places)]
    everyone = chart.add_cores()  # before the warnings add views, since the page opens on the first
    warnings = [_fault(each, places, chart) for each in record.diagnostics if each.severity != "error"]
    remarks = [warnings, (tag("p.remark", "Note: ", places.linked(note)) for note in notes(record))]
    body = [
        top,
        tag("p", tag("a", counted(len(warnings), "warning"), href="#remarks"), " below.") if warnings else None,
        _timeline(chart, everyone),
        _steps(record) if len(record.steps) > 1 else None,
        _source(record.timing, places, errors),
        _accounts(why, sensitivity, places) if why.critical_path else None,
        _section("remarks", "Warnings and notes", remarks) if warnings or notes(record) else None,
    ]
    return _document("Failed: " * record.failed + title(record), body)


def failure_page(name: str, diagnostics: Sequence[Diagnostic], hang: Hang | None) -> str:
    """For a run that stopped. A deadlock has its timeline, as far as the run got."""
    heading = f"{name} did not run to its end"
    if not hang:
        return _document(heading, [_errors(diagnostics, Places(()), None), tag("h1", heading)])
    places, launch = _places(hang.timing.program), hang.timing.program.launches[-1]
    chart, cores = Chart(hang.timing, places, hang.stuck), {str(core): core for core in launch.streams}
    # The first line of the message is the wait at fault. Show the first core that stops there.
    at_fault = (s for s in hang.stuck if str(launch.at(cores[s.core], s.position).site) in diagnostics[0].where[:1])
    core = next(at_fault, hang.stuck[0]).core
    errors = _errors(diagnostics, places, chart, [spot for spot in hang.stuck if spot.core == core])
    body = [errors, tag("h1", heading), _timeline(chart, chart.add_cores()), _source(hang.timing, places, diagnostics)]
    return _document(heading, body)


def _document(heading: str, body: Content) -> str:
    script, style = (Path(__file__).with_suffix(kind).read_text("utf-8") for kind in (".js", ".css"))
    policy = _POLICY.format(b64encode(sha256(script.encode()).digest()).decode())
    head = [
        tag("meta", charset="utf-8"),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", heading),
        tag("style", Html(style)),
    ]
    html = tag("html", tag("head", head), tag("body", body, tag("script", Html(script), type="module")), lang="en")
    return f"<!doctype html>\n{html}\n".encode(errors="replace").decode()  # a file's name need not be Unicode


def _places(program: Program) -> Places:
    ran = (i for launch in program.launches for i, n in zip(launch.instructions, launch.counts, strict=True) if n)
    return Places(site for each in ran for site in (each.site, *each.callers))


def _section(name: str, heading: str, *content: Content) -> Html:
    return tag("section", tag("h2", heading), content, id=name)


def _errors(errors: Sequence[Diagnostic], places: Places, chart: Chart | None, stuck: Sequence[Spot] = ()) -> Html:
    boxes = [_fault(each, places, chart, stuck) for each in errors]
    rest = boxes[_OPEN_ERRORS:]
    more = tag("details", tag("summary", counted(len(rest), "more error")), rest) if rest else None
    return tag("section", boxes[:_OPEN_ERRORS], more, id="errors") if boxes else Html()


def _fault(fault: Diagnostic, places: Places, chart: Chart | None, stuck: Sequence[Spot] = ()) -> Html:
    first, *rest = str(fault).splitlines()
    mark = chart.mark(stuck or spots_of(fault), first, fault.severity) if chart else None
    show = None if mark is None else tag("button", "Show in the timeline", data_mark=mark)
    details = tag("pre", places.linked("\n".join(line.removeprefix("  ") for line in rest))) if rest else None
    return tag(f"div.fault.{fault.severity}", show, tag("strong", places.linked(first)), details)


def _answer(why: Explanation, places: Places) -> Html:
    """What ran, how long it took, what limits it and what to change."""
    record = why.record
    launching = sum(first_issue(launch) - launch.begin for launch in record.timing.launches)
    cores = max(len(launch.cores) for launch in record.timing.launches)
    errors = sum(each.severity == "error" for each in record.diagnostics)
    figures = {
        "time": f"{record.time_us:,.3f} µs",
        **dict(likely_range(record)),
        "cycles": f"{record.cycles:,}",
        "of which launch": f"{launching:,.0f}",
        "cores": f"{'up to ' * (len(record.steps) > 1)}{cores}",
        "L2": record.l2,
        "check": f"{counted(errors, 'error')}; values: {verdict(record)}" if errors else verdict(record),
    }
    tensors = [each for each in record.program.tensors if each.role != "workspace"] or record.program.tensors
    shapes = [tag("span", tag("b", t.name), f" {list(t.shape)} {t.dtype}") for t in tensors[:_MOST_TENSORS]]
    shapes += [tag("span", f"and {len(tensors) - len(shapes)} more")] * (len(tensors) > len(shapes))
    params = [tag("span", f"{name}={yaml_value(value)}") for name, value in record.params.items() if value is not None]
    advice = [
        tag(
            "li",
            tag("b", f"{each.topic[:1].upper()}{each.topic[1:]}: "),
            places.linked(f"{each.change}. {words.outcome(each)}"),
            (_fault(warning, places, None) for warning in each.warnings),
        )
        for each in why.advice
    ]
    heading = words.advice_heading(why) if why.advises else "No advice was asked for."
    return tag(
        "header",
        tag("h1", title(record)),
        tag("p.items", shapes, id="shapes"),
        tag("p.items.remark", params) if params else None,
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()), id="time"),
        tag("p", tag("b", "Limit: "), places.linked(why.bottleneck), id="limit"),
        tag("div", tag("p", heading[0].upper() + heading[1:] + ":" * bool(advice)), tag("ol", advice), id="advice"),
    )


def _timeline(chart: Chart, everyone: bool) -> Html:
    views = (tag("option", name) for name in chart.views.values())
    controls = [
        tag("label", "Cores ", tag("select", views, id="view")),
        tag("label", "Cycles ", tag("input", id="from", type="number", step="any")),
        tag("label", "to ", tag("input", id="to", type="number", step="any")),
        tag("button", "The work", id="work"),
        tag("button", "Whole run", id="whole"),
        tag("span", id="selected"),
    ]
    guide = "Colour is busy, grey is stalled and white is idle. Drag or Ctrl-scroll to zoom, and Shift-drag to move. "
    guide += "Click a bar for its source." + " Further cores are left out, to keep the page small." * (not everyone)
    return _section(
        "timeline",
        "Timeline",
        tag("div.controls", controls),
        tag("p.remark", guide),
        tag("div", id="rows"),
        tag("p.remark", id="caveats"),  # below the rows, which must not move while they are zoomed
        tag("div", id="tensors"),
        tag("div", id="tooltip", role="tooltip", hidden=""),
        tag("script", chart.data(), type="application/json", id="data"),
    )


def _steps(record: Record) -> Html:
    names = "step", "kernel", "last core", "bound"
    head = tag("tr", (tag("th", name) for name in names), (tag("th.number", n) for n in ("launch", "work", "share")))
    rows = []
    for number, (step, launch) in enumerate(zip(record.steps, record.timing.launches, strict=True)):
        launching = round(first_issue(launch) - launch.begin)
        texts = tag("button", step.name, data_step=number), step.kernel, str(last_core(launch)), step.bound
        figures = f"{launching:,}", f"{step.cycles - launching:,}", f"{step.cycles / max(1, record.cycles):.1%}"
        rows.append(tag("tr", (tag("td", text) for text in texts), (tag("td.number", text) for text in figures)))
    return _section("steps", "Steps", tag("table", head, rows))


def _source(timing: Timing, places: Places, errors: Collection[Diagnostic]) -> Html:
    faulty = {site for each in errors for place in each.where if (site := places.find(place))}
    guide = "Each line's cycles, summed over its pipes, as a mean over the cores. Figures in italics include what the "
    guide += f"line calls, up to {MAX_CALLERS} calls deep. Click a line to see it in the timeline."
    files = listing(timing, places, faulty)
    return _section("source", "Source", tag("p.remark", guide), tag("div.files", files)) if files else Html()


def _accounts(why: Explanation, sensitivity: Sequence[Sensitivity], places: Places) -> Html:
    record, total = why.record, max(1, why.record.cycles)
    pipes = [(name, *(f"{cycles / total:.1%}" for cycles in pipe)) for name, pipe in record.pipes.items()]
    roofs = [(words.ROOFS[name], cycles) for name, cycles in why.roofline._asdict().items() if cycles]
    peaks = [(name, f"{cycles:,.0f}", f"{cycles / total:.1%}") for name, cycles in roofs]
    figures = words.figures_table(why)
    tables = [
        words.path_table(why, places.label),
        Table([("pipe", "busy", "stalled", "idle"), *pipes], "<>>>"),
        Table([("roofline: at its peak", "needs cycles", "share"), *peaks], "<>>"),
        figures._replace(rows=[("figures", "", ""), *figures.rows]),
        words.sensitivity_table(record, sensitivity),
    ]
    return _section(
        "accounts",
        "Where the cycles go",
        tag("div.tables", (places.table(table) for table in tables if table.rows)),
        places.table(words.stalls_table(why, places.label)),
        (tag("p.remark", line) for line in words.more_stalls(why)),
    )
