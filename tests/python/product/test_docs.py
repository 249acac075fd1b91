"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import dlinspect
from support import ROOT, logged, steps_in, tiny_llama, tokens

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/attach.md", "docs/diagnosis.md", "docs/precision.md", "docs/plugins.md"],
)
@pytest.mark.usefixtures("_ends_debug")
def test_the_first_example_logs_a_run(page):
    shutil.copytree(ROOT / "configs", "configs")
    Path("config.yaml").write_text(blocks("docs/config.md", "yaml")[0].replace('"0-3", 7', "0"))
    model = tiny_llama()
    model.register_forward_hook(lambda module, args, output: output.logits)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    exec(blocks(page, "python")[0], {**names, "batches": [tokens(0)], "dlinspect": dlinspect})
    assert steps_in(logged()) == [0]


def test_the_examples_of_the_casts_and_of_the_debug_api():
    shutil.copytree(ROOT / "configs", "configs")
    names = {"torch": torch}
    for page in ("docs/casts.md", "docs/nvdlfw_inspect.md"):
        exec(blocks(page, "python")[0], names)
    torch.testing.assert_close(names["decoded"], names["x"], rtol=2**-4, atol=1e-3)
    assert names["stats"]["l1_norm"] == 4


def test_the_records_example_is_readable():
    Path("record.jsonl").write_text(blocks("docs/record.md", "json")[0])
    values = logged("record.jsonl")
    assert values[0, "model.fc", "output", "exponent_histogram[-1]"] == 40
    assert values[0, None, None, "skipped"] == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / file if file else page).read_text(errors="replace")  # or a picture
        headings = re.findall(r"^#+ (.*)", target, re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
