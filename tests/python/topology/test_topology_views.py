"""topoviz's page, graph and tree, read back by a parser, a browser and Graphviz."""

import json
import random
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest

import topology_reference as reference
from topology_support import (
    TWO_LEAVES,
    error_of,
    instance,
    json_of,
    text_of,
    write,
    write_job,
    write_run,
)

VIZ = "topoviz --topology t.conf --hosts hosts"
HOSTILE = '</script><img src=x onerror="alert(1)">&amp;\'\\'


class Page(HTMLParser):
    """The hosts of graph.html, each with its attributes and the switches around it."""

    def __init__(self):
        super().__init__()
        self.tags, self.boxes, self.hosts = [], [], {}
        self.text = Path("graph.html").read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.tags.append(tag)
        if tag == "div":
            if attributes.get("class") == "name":
                self.boxes[-1] = attributes["title"]
            self.boxes.append(None)
        if tag == "button":
            name = attributes["title"].split("\n")[0]
            self.hosts[name] = {**attributes, "path": tuple(filter(None, self.boxes))}

    def handle_endtag(self, tag):
        if tag == "div":
            self.boxes.pop()


@pytest.mark.parametrize("hosts", [16, 2048])
def test_the_page_nests_every_host_and_needs_nothing_else(hosts):
    network = reference.random_network(random.Random(0), hosts, hosts // 4)
    write_job(network)
    assert json_of("topoviz --topology t.conf")["files"] == ["graph.html"]
    page = Page()
    assert {name: host["path"] for name, host in page.hosts.items()} == network
    assert page.boxes == []
    assert not re.search(r"https?:|\bsrc=|\bhref=|url\(|@import", page.text)


def test_colours_and_stragglers():
    network = reference.fat_tree(random.Random(0), [3, 4])
    write_job(network, list(network)[:8])
    write_run("n3", "n5", "n3")
    result = json_of(f"{VIZ} -t 8 -c 2 -p 2 -d 2 --stragglers run --color stage")
    assert result["stragglers"] == ["n3", "n5"]
    page = Page()
    hosts = list(page.hosts.values())
    for kind, expected in {"ring": [0, 1, 0, 1, 4, 5, 4, 5], "stage": [0] * 4 + [4] * 4}.items():
        colours = [re.search(f"--{kind}:(#\\w+)", host["style"])[1] for host in hosts[:8]]
        assert [colours.index(colour) for colour in colours] == expected
    assert [n for n, host in enumerate(hosts) if "straggler" in host["class"]] == [3, 5]
    assert [n for n, host in enumerate(hosts) if "idle" in host["class"]] == [8, 9, 10, 11]
    assert "rank 9 was 30.0% slower in backward at step 3" in page.hosts["n3"]["title"]
    assert '<main data-layout="tree" data-size="named" data-colour="stage">' in page.text


def test_degrees_alone_show_the_best_placement():
    write_job(TWO_LEAVES)
    assert json_of("topoviz --topology t.conf -t 8 -p 2 -d 2")["cost"] == 8


def test_the_terminal_tree():
    write_job({**TWO_LEAVES, "e": ("alone",)}, "abc")
    write_run("b")
    assert text_of(f"{VIZ} -t 8 -p 1 -d 3 --tree --stragglers run").split("\n\n")[0].split(
        "\n"
    ) == [
        "top  4 hosts",
        "├─ s1  2 hosts",
        "│  ├─ a  ring 0, stage 0",
        "│  └─ b  ring 0, stage 0  straggler: rank 9 was 10.0% slower in backward at step 1",
        "└─ s2  2 hosts",
        "   ├─ c  ring 0, stage 0",
        "   └─ d  not in the job",
        "alone  1 host",
        "└─ e  not in the job",
    ]
    assert not Path("graph.html").exists()
    assert "give only one" in error_of(f"{VIZ} --tree --dot -")


def test_names_stay_text():
    write("t", [instance(HOSTILE, [HOSTILE], HOSTILE), instance("\x1b[2J", ["\x1b[2J"])])
    write_run(HOSTILE)
    tree = text_of("topoviz --topology t --stragglers run --tree --html graph.html")
    assert "\x1b" not in tree
    page = Page()
    assert page.hosts[HOSTILE]["path"] == (HOSTILE,)
    assert ("img" in page.tags, page.tags.count("script")) == (False, 1)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_graph():
    write("t", [instance(HOSTILE, ["top", "leaf"]), instance("b", ["top"])])
    write_run("b")
    graph = text_of("topoviz --topology t --stragglers run --dot -")
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson"], input=graph, text=True))
    names = [step["text"] for box in drawn["objects"] for step in box["_ldraw_"] if "text" in step]
    edges = {(names[edge["tail"]], names[edge["head"]]) for edge in drawn["edges"]}
    assert edges == {("top", "leaf"), ("leaf", HOSTILE), ("top", "b")}
    assert drawn["objects"][names.index("b")]["color"] == "red"


USE_THE_PAGE = """<script>
const seen = [];
const look = () => seen.push([document.querySelector("output").textContent,
  document.querySelectorAll(".lit").length, document.querySelectorAll("path").length]);
document.getElementById("h0").click();
look();
document.getElementById("find").value = "worker 3";
document.getElementById("find").dispatchEvent(new Event("input"));
look();
document.getElementById("h2").dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
document.title = JSON.stringify([...seen, document.getElementById("tip").textContent]);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_traces_finds_and_explains():
    write_job(TWO_LEAVES, "acbd")
    text_of(f"{VIZ} -t 8 -p 1 -d 4")
    write("used.html", Path("graph.html").read_text() + USE_THE_PAGE)
    browser = ["chromium", "--headless", "--no-sandbox", "--user-data-dir=profile", "--dump-dom"]
    browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    dom = subprocess.check_output([*browser, Path("used.html").resolve().as_uri()], timeout=120)
    assert json.loads(unescape(re.search("<title>(.*)</title>", dom.decode())[1])) == [
        ["DP group of 4: distance 16", 4, 4],
        ["1 found", 1, 0],
        "c\nworker 1\nranks 8-15\nring 0, stage 0",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "topoviz -o t.conf",
        "topoviz --dot link",
        "topoviz -o new --dot ./new",
        "topoviz --hosts hosts -o hosts",
        "topoviz --stragglers . -o verdicts-0000.jsonl",
        "topoassign --hostfile new --rankfile new",
        "topoassign --hosts hosts --hostfile ./hosts",
    ],
)
def test_no_output_replaces_an_input_or_another_output(line):
    write_job(TWO_LEAVES, "abcd")
    Path("link").symlink_to("t.conf")
    Path("verdicts-0000.jsonl").touch()
    before = {file: file.read_text() for file in Path().iterdir()}
    assert "would overwrite" in error_of(f"{line} --topology t.conf -t 8 -p 1 -d 4")
    assert {file: file.read_text() for file in Path().iterdir()} == before
