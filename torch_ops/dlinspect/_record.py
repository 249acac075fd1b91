"""Reads run records."""

import os
from pathlib import Path
from typing import Any

from dlinspect._errors import warn
from dlinspect._native import native


def read(run: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Returns a run's rows, ready for `pandas.DataFrame`.

    `run` is a run folder, or a `log_dir` for its newest run. It may be live or killed. Each row
    has the keys step, layer, tensor, stat, value, rank and source_rank.
    """
    rows, warnings = native.read_rows(Path(run).expanduser())
    warn(warnings)
    return rows
