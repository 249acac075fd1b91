"""What each release saved still opens, and what it offered is still there.

tests/fixtures/make.py made the files, from a layer that adds up its four inputs.
"""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

import dlinspect
from commands import answer
from interface import describe_interface, split, still_works
from support import ROOT, logged, steps_in

RELEASES = sorted((ROOT / "tests/fixtures").glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def test_there_is_a_release():
    assert RELEASES


def test_the_interface(release):
    present = {split(line)[0]: line for line in describe_interface()}
    broken = {}
    for line in (release / "interface.txt").read_text().splitlines():
        now = present.get(split(line)[0])
        if now is None or not still_works(line, now):
            broken[line] = now
    assert broken == {}


@pytest.mark.parametrize(
    ("new", "works"),
    [
        ("f(a, b=1, c=2, *, k=3, m=4) -> T", True),
        ("f(a=0, b=1, k=3) -> T", True),
        ("f(a, *, b=1, k=3) -> T", False),
        ("f(a, c=2, b=1, *, k=3) -> T", False),
        ("f(x, b=1, *, k=3) -> T", False),
        ("f(a, b=10, *, k=3) -> T", False),
        ("f(a, b=1) -> T", False),
        ("f(a, b=1, *, k=3, m) -> T", False),
        ("f(a, b=1, *, k=3) -> U", False),
    ],
)
def test_only_additions_pass(new, works):
    assert still_works("f(a, b=1, *, k=3) -> T", new) == works


def test_the_record(release):
    merged, first = logged(release / "record"), logged(release / "record", rank=0)
    assert steps_in(merged) == [0, 1, 2, 3]
    assert [merged[step, "model.0", "output", "max"] for step in range(3)] == [5, 9, 13]
    assert [first[step, "model.0", "output", "max"] for step in range(4)] == [4, 8, 12, 16]
    assert merged[0, "model.0", "output", "exponent_histogram[2]"] == 4
    assert math.isnan(merged[3, "model.0", "wgrad", "max"])
    rows = dlinspect.read(release / "record")
    holders = {row["source_rank"] for row in rows if row["stat"] == "max" and row["rank"] is None}
    assert holders == {1}


def test_the_records_verdicts(release):
    Path("topology").write_text("SwitchName=s Nodes=n[0-2]")
    arguments = ["--topology", "topology", "-t", 8, "-p", 1, "-d", 2]
    result = answer("topoassign", *arguments, "--stragglers", release / "record")
    assert result["hosts"] == ["n0", "n2"]


@pytest.mark.parametrize("recipe", ["fp8_delayed_scaling", "mxfp8", "nvfp4"])
def test_the_dumps(release, recipe):
    dump = torch.load(release / f"dump_{recipe}.pt", weights_only=True)
    assert dump["high_precision"].tolist() == [[0.5, -1, 2, 6]]
    stored = dump["quantized"]
    assert stored.pop("recipe") == recipe
    del stored["format"], stored["format_version"]
    torch.testing.assert_close(torch.ops.dlinspect.dequantize(**stored), dump["high_precision"])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_exported_model_goes_on_counting(release):
    model = torch.jit.load(release / "exported.pt")
    assert model(torch.full((1, 4), 4.0)).item() == 16
    values = {(row["tensor"], row["stat"]): row["value"] for row in dlinspect.read_exported(model)}
    assert [values["output", stat] for stat in ("max", "mean", "numel")] == [16, 8, 3]
    assert values["output", "exponent_histogram[2]"] == 2
    assert values["weight", "numel"] == 4


def test_the_scaling_state(release):
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    nn.init.ones_(model[0].weight)
    with dlinspect.attach(model, {}, recipe="fp8_delayed_scaling") as inspector:
        inspector.load_state_dict(torch.load(release / "scaling.pt", weights_only=True))
        # The saved amax is 6, at which a larger input saturates.
        assert model(torch.tensor([[100.0, 0, 0, 0]])).item() == pytest.approx(6)
        inspector.step()
