"""The page of dlinspect report, read back by a parser and used in a browser."""

import json
import math
import re
import shutil
import subprocess
import warnings
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import dlinspect
from commands import answer, output, refusal
from support import mlp
from written_runs import HOSTILE, line, slot, write_run


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        output("report", run, "--html", "page.html")
        self.source = Path("page.html").read_text()
        self.tags, self.ids, self.texts = [], [], []
        self.feed(self.source)
        self.data = json.loads(self.texts[self.tags.index("script")])

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.texts.append("")
        self.ids += [value for name, value in attrs if name == "id"]

    def handle_data(self, data):
        if self.texts:
            self.texts[-1] += data


def test_a_real_run_has_its_findings_first_and_needs_nothing_else():
    model = mlp()
    with warnings.catch_warnings(), dlinspect.attach(model) as inspector:
        warnings.simplefilter("ignore", dlinspect.NonFiniteWarning)
        for step in range(4):
            model[2].weight.data[0, 0] = math.inf if step == 3 else 0.1
            loss = model(torch.randn(4, 6)).square().mean()
            loss.backward()
            inspector.log("loss", loss)
            inspector.step()
    page = Page("dlinspect_runs")
    sections = ["findings", "explorer", "scalars", "advice"]
    assert [name for name in page.ids if name in [*sections, "ranks"]] == sections
    assert answer("report", "dlinspect_runs")["findings"][0]["message"] in page.texts
    names = [layer["name"] for layer in page.data["layers"]]
    assert names == ["model.0", "model.0.bias", "model.1", "model.2", "model.2.bias"]
    assert not re.search(r"https?:|\bsrc=|\bhref=|url\(|@import", page.source)


STEPS, SPIKE, BROKEN = 3000, 1234, 2990
LAYERS = ["__proto__", "model.spiking", HOSTILE, "model.last"]


def write_long_run():
    """A spike of one step, non-finite values at the end, and a slow rank."""

    def row(step, layer):
        size = (1 + 0.1 * math.sin(step)) * (50 if (step, layer) == (SPIKE, "model.spiking") else 1)
        size = math.nan if step >= BROKEN and layer in LAYERS[2:] else size
        return slot(layer, histogram=[[-40, 1], [-20, 2], [0, 7]], rms=size, cur_amax=1.5 * size)

    scalars = {"loss": 2.5, HOSTILE: -3e-12}
    lines = [line(s, *(row(s, layer) for layer in LAYERS), scalars=scalars) for s in range(STEPS)]
    lines[0]["slots"].insert(3, slot(HOSTILE, "weight", **{"mxfp8_underflows%": 50, HOSTILE: 1}))
    write_run("run", lines)
    slowest = [{"rank": 1, "node": HOSTILE, "slowdown": 0.25, "phase_s": [0.35, 0.3, 0.5, 0.1]}]
    timing = {"ranks": 2, "steps": 1500, "ranks_per_band": 1, "band_slowdowns": [0, 0.25]}
    timing |= {"median_phase_s": [0.1, 0.3, 0.5, 0.1], "slowest": slowest}
    reports = [line(step, timing=timing) for step in (1499, 2999)]
    return write_run("run", reports, "verdicts-0000.jsonl")


def test_names_stay_text():
    page = Page(write_long_run())
    assert ("img" in page.tags, page.tags.count("script")) == (False, 2)
    assert [layer["name"] for layer in page.data["layers"]] == LAYERS
    cells = [text for tag, text in zip(page.tags, page.texts, strict=True) if tag == "td"]
    assert cells.count(HOSTILE) == 2  # the slow node, and the layer in the advice


def test_a_run_without_steps_has_a_page():
    assert "no steps yet" in Page(write_run("run", [])).source


USE_THE_PAGE = """<script>
const seen = {};
const chosen = () => document.querySelector("#layer h2").firstChild.textContent;
const point = (type, step, row, map = "map") => {
  const canvas = document.querySelector(`#${map} canvas`);
  const box = canvas.getBoundingClientRect();
  const x = canvas.frame.x(step + 0.5);
  const y = canvas.frame.top + TALLEST_ROW * (row + 0.5);
  canvas.dispatchEvent(new PointerEvent(type, {clientX: box.left + x, clientY: box.top + y}));
  const [red, green, blue] = canvas.getContext("2d").getImageData(x + 1, y, 1, 1).data;
  return [byId("tip").textContent.split("\\n"), (red << 16 | green << 8 | blue).toString(16)];
};
seen.start = chosen();
seen.spike = point("pointermove", 1234, 1);
seen.broken = point("pointermove", 2992, 3);
seen.rank = point("pointermove", 100, 1, "rank-map")[0];
point("pointerdown", 500, 0), point("pointerup", 500, 0);
seen.clicked = chosen();
byId("map").dispatchEvent(new KeyboardEvent("keydown", {key: "ArrowDown"}));
seen.next = chosen();
point("pointerdown", 1000, 0), point("pointerup", 2000, 0);
seen.zoom = [view.from, view.to].map((step) => Math.round(step / 100));
byId("filter").value = "LAST", byId("filter").oninput();
seen.filtered = point("pointermove", 1500, 0)[0][0];
document.querySelector(".finding button").click();
seen.shown = [chosen(), view.from, view.to];
seen.scalars = data.scalars.map(({ curve }) => decode(curve).map(describeValues));
seen.flushed = ["e4m3", "e5m2"].map((type) => data.layers[0].slots[0].histogram[type][2]);
seen.elements = ["img", "#layer canvas"].map((name) => document.querySelectorAll(name).length);
document.title = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_one_bad_step_among_thousands():
    Path("used.html").write_text(Page(write_long_run()).source + USE_THE_PAGE)
    browser = ["chromium", "--headless", "--no-sandbox", "--user-data-dir=profile", "--dump-dom"]
    browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser += ["--window-size=1280,900", Path("used.html").resolve().as_uri()]
    dom = subprocess.check_output(browser, timeout=120).decode()
    spike = f"output rms: {50 * (1 + 0.1 * math.sin(SPIKE)):.3g}"
    seen = json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))
    for name in ("spike", "broken"):
        assert float(seen[name][0].pop().removeprefix("usually ")) == pytest.approx(1, abs=0.05)
    assert seen == {
        "start": HOSTILE,
        "spike": [["model.spiking", "step 1,234", spike], "c8102e"],
        "broken": [["model.last", "steps 2,990 to 2,999", "output rms: NaN or infinite"], "3b0f5c"],
        "rank": ["rank 1", "steps 0 to 2,999", "25.0% slower than the median"],
        "clicked": "__proto__",
        "next": "model.spiking",
        "zoom": [10, 20],
        "filtered": "model.last",
        "shown": [HOSTILE, 0, STEPS],
        "scalars": [["2.5"], ["-3e-12"]],
        "flushed": [0.3, 0.1],
        "elements": [0, 2],
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--html run/record-0000.jsonl", "would overwrite the record"),
        ("--precision-config link", "would overwrite the record"),
        ("--html out --precision-config ./out", "would overwrite the file of --html"),
        ("--html absent/page.html", "does not exist"),
        ("--html run", "cannot be written"),
        ("--html -", "name a file"),
    ],
)
def test_bad_places_are_refused(flags, expected):
    record = Path(write_run("run", [line(0, slot("x", rms=1))]), "record-0000.jsonl")
    Path("link").symlink_to(record)
    before = record.read_text()
    assert expected in refusal("report", "run", *flags.split())
    assert record.read_text() == before


@pytest.mark.parametrize(
    "command",
    [
        "report run --html",
        "report run --precision-config",
        "topoviz --topology t.conf --html",
        "topoviz --topology t.conf --dot",
        "topoassign --topology t.conf -t 8 -p 1 -d 1 --hostfile",
        "topoassign --topology t.conf -t 8 -p 1 -d 1 --rankfile",
        "topoassign --topology t.conf -t 8 -p 1 -d 1 --exclude-file",
        "topoassign --topology t.conf -t 8 -p 1 -d 1 --hosts",
        "sps2mfu -s 1 -l 8 -m 7b -n 8 -t 312 --hardware",
    ],
)
def test_an_empty_path_is_not_taken_for_none(command):
    write_run("run", [line(0, slot("x", rms=1))])
    Path("t.conf").write_text("SwitchName=s Nodes=a")
    words = command.split()
    assert refusal(*words, "").startswith(f"{words[-1]}: is empty")
