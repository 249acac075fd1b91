"""One program and plug-in, written for nvdlfw-inspect, run on it and under compat.install()."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "peer_program" / "train.py"
WITH_COMPAT = (
    "import dlinspect.compat, runpy, sys; dlinspect.compat.install(); "
    "runpy.run_path(sys.argv.pop(1)); "
    "assert 'nvdlfw' not in sys.modules['nvdlfw_inspect.api'].__file__"
)
LINE = r"[-\d]{10} [\d:]{8},\d{3} - INFO - (\S+) \t{4} iteration=(\d{6}) \t{4} value=([-.\d]+)"


def run(folder, ranks, *launcher):
    """For each rank: what it printed, its rows of statistics, and its layers' events."""
    folder = Path(folder).absolute()
    folder.mkdir()
    commands = (
        [sys.executable, *launcher, PROGRAM, folder, str(r), str(ranks)] for r in range(ranks)
    )
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands
    ]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    for rank in range(ranks):
        name = f"nvdlfw_inspect_globalrank-{rank}.log"
        lines = (folder / "nvdlfw_inspect_statistics_logs" / name).read_text().splitlines()
        events = (folder / "nvdlfw_inspect_logs" / name).read_text()
        rows = [re.fullmatch(LINE, line).groups() for line in lines]
        yield printed[rank], rows, re.findall(r" - INFO - (Assigned.*|.*clamping.*)", events)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_prints_and_logs_the_same(ranks):
    both = zip(run("ours", ranks, "-c", WITH_COMPAT), run("peer", ranks), strict=True)
    for (printed, rows, events), (peer_printed, peer_rows, peer_events) in both:
        assert (printed, events) == (peer_printed, peer_events)
        assert len(rows) == 37
        assert [row[:2] for row in rows] == [row[:2] for row in peer_rows]
        values = [float(row[2]) for row in peer_rows]
        assert [float(row[2]) for row in rows] == pytest.approx(values, abs=6e-5)
