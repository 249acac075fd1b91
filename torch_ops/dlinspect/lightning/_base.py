"""What the callbacks share, under either of Lightning's package names."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _callback_base() -> type:
    """A trainer accepts only callbacks of its own package, so this derives from those in use."""
    packages = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in packages if find_spec(name.partition(".")[0])]
    if not installed:
        raise ImportError("dlinspect.lightning needs Lightning: pip install lightning")
    in_use = [name for name in installed if name in sys.modules] or installed
    return type("Callback", tuple(import_module(name).Callback for name in in_use), {})


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = _callback_base()

__all__ = ["Callback"]


def logging_step(trainer: Any) -> int:
    """The step of Lightning's own rows. `global_step` counts each optimizer, and runs ahead."""
    step: int = trainer.fit_loop.epoch_loop._batches_that_stepped
    return step


def folder_to_log_in(
    trainer: Any, log_dir: str | os.PathLike[str] | None, own_run: Path | None
) -> Path:
    """A resumed fit continues its own run, which need not be the newest in the folder."""
    folder = Path(log_dir or Path(trainer.default_root_dir) / "dlinspect_runs")
    folder = folder.expanduser().absolute()
    if own_run and trainer.global_step > 0 and own_run.parent == folder and own_run.is_dir():
        return own_run
    return folder
