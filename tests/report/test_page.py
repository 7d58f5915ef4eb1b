"""The HTML report in a real browser. Times to point at come from the run's own record, so any preset will do."""

import re
import shutil
from functools import cache

import numpy as np
import pytest

import npusim as npu
from npusim.cli import main
from npusim.errors import Site
from npusim.report import chart
from npusim.report.lanes import PIPE_COLOURS, choose_cores, lanes_of
from npusim.report.markup import Places
from tests.support.examples import PROGRAMS, timed

HOSTILE = "</script><img src=x onerror=window.hacked=1><!--&amp;$&"
QUICK = ("--no-advice", "--timing-only")
SHAPES = """
@k.tensors
def _():
    return dict(x=npu.Input(1024, "fp32"), y=npu.Output(1024, "fp32"))
"""
# On the textbook chip the load takes cycles 0 to 64, the exp 64 to 68, and the store 68 to 132.
KERNEL = """import npusim as npu
from parts.k import load
TOKEN = "private"
@npu.kernel
def k(core, x, y):
    a, b = core.ub.alloc(1024, "fp32"), core.ub.alloc(1024, "fp32")
    load(core, a, x)
    core.exp(b, a)
    core.copy(y, b)
"""


class Report:
    def __init__(self, page):
        self.page, self.text = page, page.inner_text

    def zoom(self, start, end):
        for name, value in (("#from", 0), ("#to", end), ("#from", start)):
            self.page.fill(name, str(value))
            self.page.press(name, "Enter")

    def range(self):
        return [float(self.page.input_value(name)) for name in ("#from", "#to")]

    def row(self, label):
        return self.page.locator(".row").filter(has=self.page.get_by_text(re.compile(f"^{label}(0–.*)?$")))

    def scale(self, label):
        """The row's box, and the cycles at its edges."""
        canvas = self.row(label).locator("canvas")
        canvas.evaluate("node => (node.scrollIntoView({block: 'center'}), new Promise(requestAnimationFrame))")
        return canvas.bounding_box(), *self.range()

    def point(self, label, time, down=0.5):
        box, start, end = self.scale(label)
        self.page.mouse.move(box["x"] + (time - start) / (end - start) * box["width"], box["y"] + down * box["height"])
        return self.tooltip()

    def tooltip(self):
        return self.page.evaluate("tooltip.hidden ? '' : tooltip.innerText")

    def pixels(self, label):
        """Red, green, blue and alpha along the foot of a row."""
        read = "node => [...node.getContext('2d').getImageData(0, node.height - 1, node.width, 1).data]"
        return np.reshape(self.row(label).locator("canvas").evaluate(read), (-1, 4))


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(file, *options):
        path = tmp_path_factory.mktemp("report") / "report.html"
        main(["explain", str(PROGRAMS / file), "--html", str(path), *options])
        return path

    return write


@pytest.fixture
def opened(browser, written):
    """Opens a run's report, and afterwards holds that no page had a fault or asked for anything."""
    faults, requests = [], []
    listeners = {"pageerror": lambda fault: faults.append(fault), "request": lambda each: requests.append(each.url)}
    for event, listener in listeners.items():
        browser.on(event, listener)

    def open_report(file, *options, width=1300):
        browser.set_viewport_size({"width": width, "height": 720})
        browser.goto(written(file, *options).as_uri())
        assert browser.locator("#rows").count(), browser.inner_text("body")
        browser.wait_for_selector(".row")
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        return Report(browser)

    yield open_report
    for event, listener in listeners.items():
        browser.remove_listener(event, listener)
    assert faults == [] and all(url.endswith("/report.html") for url in requests)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small") / "mine"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts" / "k.py").write_text("def load(core, a, x):\n    core.copy(a, x)\n")
    (folder / "k.py").write_text(KERNEL + SHAPES)
    (folder / "run.yaml").write_text("{hardware: textbook, kernel: 'k.py:k', cores: 1}")
    return folder / "run.yaml"


def bottom(locator):
    box = locator.bounding_box()
    return box["y"] + box["height"]


@pytest.mark.parametrize(
    ("fault", "lines"), [("race", {"MTE2": 8, "MTE3": 11}), ("deadlock", {"MTE2": 10, "MTE3": 13})]
)
def test_an_error_comes_first_and_is_marked_on_its_core(opened, fault, lines):
    report = opened(f"faults/{fault}.yaml", width=800)
    assert report.text("body").strip().split("\n")[1].startswith(f"error: {fault}")
    report.page.click("text=Show in the timeline")
    for pipe, line in lines.items():
        report.scale(f"vector0 {pipe}")
        box = report.row(f"vector0 {pipe}").locator(".mark").bounding_box()
        report.page.mouse.move(box["x"] + box["width"] - 12, box["y"] + 10)
        assert re.match(rf"error: {fault}.*\nat {fault}.py:{line}\n", report.tooltip(), re.DOTALL)
        assert ("for ever, from" in report.tooltip()) == (fault == "deadlock")
    assert report.page.locator("tr.faulty .line").all_inner_texts() == list(map(str, lines.values()))


def test_a_flag_is_marked_on_a_pipe_that_has_no_bars(opened):
    assert opened("faults/left_set.yaml").page.locator(".mark").count() == 1


def test_a_run_that_stops_replaces_the_old_page(tmp_path):
    (page := tmp_path / "report.html").write_text("passed")
    assert main(["explain", str(PROGRAMS / "faults/out_of_bounds.yaml"), "--html", str(page)]) == 1
    assert re.search(r"<strong>error: out_of_bounds\S+ .*out of bounds", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("width", [800, 1300])
def test_the_first_screen_has_the_answer(opened, width):
    settings = {"params.size": 65536, "params.stages": 1, "params.tile": 1024, "hardware": "textbook", "cores": 1}
    report = opened("elementwise.yaml", *(f"--set={key}={value}" for key, value in settings.items()), width=width)
    why = npu.explain(PROGRAMS / "elementwise.yaml", overrides=settings, timing_only=True)
    parts = {"h1": "elementwise on textbook", "#shapes": "[65536]", "#time": f"{why.result.cycles:,}"}
    for part, text in (parts | {"#limit": why.bottleneck, "#advice": why.advice[0].change}).items():
        assert text in report.text(part) and bottom(report.page.locator(part)) < 720
    assert report.page.locator("pre").count() == 0


def test_a_zoomed_tooltip_belongs_to_the_bar_under_the_pointer(opened):
    report, timing = opened("flash_attention.yaml", *QUICK), timed("flash_attention.yaml").timing
    begin = next(iter(timing.launches[0].cores.values())).begin
    assert report.range() == pytest.approx([begin, timing.cycles], abs=0.01)
    report.zoom(round((begin + timing.cycles) / 2), timing.cycles)
    hits = []
    for lane in lanes_of(timing, choose_cores(timing)[:2]):
        if lane.pipe in ("s", "fix", "mte3"):
            box, start, end = report.scale(lane.label)
            for x in range(7, int(box["width"]), 45):
                time = start + x / box["width"] * (end - start)
                under = np.flatnonzero((lane.start < time - 0.1) & (time + 0.1 < lane.end))
                for bar in under:
                    report.page.mouse.move(box["x"] + x, box["y"] + 2 + x % 19)
                    words = report.tooltip().replace(",", "").split()
                    assert words[0] == ("Busy" if lane.busy[bar] else "Stalled") and lane.label in " ".join(words)
                    assert [float(words[3]), float(words[5])] == pytest.approx(
                        [lane.start[bar], lane.end[bar]], abs=0.06
                    )
                    hits.append(" ".join(words))
    assert sum(hit.startswith("Stalled") for hit in hits) > 20
    assert any(
        re.search(r"cross-core flag.*called from.*Waiting for signal on \w+\d.*called from", hit) for hit in hits
    )


def test_a_stall_has_its_length_cause_and_awaited_line_with_the_caller(opened, small):
    assert opened(small, *QUICK).point("core0 V", 30).split("\n") == [
        "Stalled 64 cycles, 0 to 64",
        "core0 V: flag (MTE2->V)",
        *("at mine/k.py:8", "core.exp(b, a)"),
        "Waiting for copy a ← x, on MTE2",
        *("at parts/k.py:2", "core.copy(a, x)", "called from mine/k.py:7", "load(core, a, x)"),
    ]


def test_bars_end_where_they_end(opened, small):
    report = opened(small, *QUICK)
    report.zoom(20, 70)
    load, vector = report.pixels("core0 MTE2"), report.pixels("core0 V")
    per_cycle = len(load) / 50
    assert load[:, 3].sum() / 255 == pytest.approx(44 * per_cycle, abs=1)
    assert (vector[: int(48 * per_cycle), 3] == 255).all() and not vector[int(48 * per_cycle) + 1 :, 3].any()
    assert "#{:02X}{:02X}{:02X}".format(*vector[int(46 * per_cycle)]) == PIPE_COLOURS["v"]
    assert report.point("core0 MTE2", 63.9).startswith("Busy 64") and report.point("core0 MTE2", 64.2) == ""


def test_dragging_zooms_the_lanes_and_the_buffers_together(opened, small):
    report = opened(small, *QUICK)
    report.point("core0 UB", 33)
    report.page.mouse.down()
    report.point("core0 UB", 99)
    report.page.mouse.up()
    assert report.range() == pytest.approx([33, 99], abs=0.2)
    assert report.point("core0 UB", 50, 0.25) == "a [1024] fp32\ncore0 UB bytes 0–4,095, live from 0 to 68"
    assert report.point("core0 UB", 90, 0.75).endswith("live from 64 to 132")
    live, stalled = report.pixels("core0 UB")[:, 3] > 128, report.pixels("core0 MTE2")[:, 3] > 128
    assert abs(live.argmax() - stalled.argmin()) <= 1  # b comes to life as the load ends


def test_the_buffers_list_their_tensors_and_addresses(opened):
    listed = opened("softmax.yaml", *QUICK).text("#tensors").replace(",", "")
    launch = timed("softmax.yaml").program.launches[0]
    used = {view.tensor for each in launch.instructions for view in each.writes if view.space == "ub"}
    assert len(used) > 2 and all(f"{t.name} {t.addr}–{t.addr + t.nbytes - 1}" in listed for t in used)


def test_a_chain_has_named_steps_with_their_last_cores_and_launches_apart(opened):
    report, result = opened("transformer_block.yaml", *QUICK, width=800), timed("transformer_block.yaml")
    assert report.page.locator(".step b").all_inner_texts() == [step.name for step in result.steps]
    rows = report.page.locator("#steps tr").all_inner_texts()[1:]
    for row, shown, step, launch in zip(
        rows, report.page.locator(".step small").all_inner_texts(), result.steps, result.timing.launches, strict=True
    ):
        name, _, core, _, launching, work, _ = row.replace(",", "").split("\t")
        times = {str(core): times for core, times in launch.cores.items()}[core]
        assert name == step.name and core in shown.split(", ") and int(launching) + int(work) == step.cycles
        assert times.finish > launch.begin + launch.cycles - 1 and abs(launch.begin + int(launching) - times.begin) < 1
    report.page.click("#steps button:text-is('down')")
    assert report.range() == pytest.approx([times.begin, result.cycles], abs=0.01)


def test_a_long_run_keeps_its_scalar_lanes_and_says_what_it_leaves_out(opened, monkeypatch):
    monkeypatch.setattr(chart, "MOST_INSTRUCTIONS", 3000)
    report = opened("large/flash_attention_4096.yaml", *QUICK, "--set=params.heads=1", width=800)
    scalar = [label for label in report.page.locator(".lane .label").all_inner_texts() if label.endswith(" S")]
    assert len(scalar) == 3 and all(report.pixels(label)[:, 3].mean() > 100 for label in scalar)
    assert re.search("the share of the time. Only the first", report.text("#caveats"))
    tips = (report.point(scalar[1], time) for time in np.linspace(*report.range(), 60)[1:-1])
    assert any("cross-core flag" in tip for tip in tips)


def test_the_source_has_each_lines_cycles_and_is_linked_to_the_timeline(opened, small):
    report = opened(small, *QUICK)
    rows = [row.split("\t")[:3] for row in report.page.locator("tr.ran").all_inner_texts()]
    assert sorted(rows, key=lambda row: row[2]) == [
        ["64", "", "2"],
        ["64", "", "7"],
        ["4", "64", "8"],
        ["64", "68", "9"],
    ]
    assert "private" not in report.page.content()
    report.page.click("tr.ran:has-text('load(core, a, x)')")
    assert report.pixels("core0 MTE2")[9, 3] == 255 and report.pixels("core0 MTE3")[-9, 3] < 60
    report.point("core0 MTE3", 100)
    report.page.mouse.down()
    report.page.mouse.up()
    assert "core.copy(y, b)" in report.text("tr.chosen") and bottom(report.page.locator("tr.chosen")) < 720


def test_a_users_text_stays_text_and_loses_its_folders(opened, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(4096, np.float32))
    tensors = (
        f"{{x: {{space: gm, shape: [4096], dtype: fp32}}, '{HOSTILE}': {{space: ub, shape: [4096], dtype: fp32}}}}"
    )
    inputs = f"inputs: {{x: {tmp_path}/x.npy}}"
    load = f"{{op: copy, dst: '{HOSTILE}', src: x, region: '{HOSTILE}'}}"
    step = f"- {{name: '{HOSTILE}', streams: {{core0: [{load}]}}}}\n"
    (file := tmp_path / "<b>run.yaml").write_text(f"hardware: textbook\ntensors: {tensors}\nsteps:\n{step}{inputs}")
    report = opened(file)
    assert report.text("h1") == f"{HOSTILE} on textbook" and HOSTILE in report.text("#tensors")
    assert f"copy {HOSTILE} ← x\nat <b>run.yaml:4" in report.point("core0 MTE2", 50)
    assert report.page.evaluate("window.hacked") is None and report.page.locator("img").count() == 0
    assert "x: …/x.npy" in report.text("#source") and str(tmp_path) not in report.page.content()


def test_files_of_one_name_get_just_enough_of_their_folders():
    files = ["/a/x/k.py", "/a/y/k.py", "/a/other.py", "/t/ipykernel_1/11.py", "/t/ipykernel_1/22.py"]
    places = Places(Site(file, 1) for file in files)
    assert [places.names[file] for file in files] == ["x/k.py", "y/k.py", "other.py", "<cell> (1)", "<cell> (2)"]
    assert places.linked("k.py:1 and other.py:1").count("<a") == 1
