"""What dlinspect raises and warns with."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class ConfigError(ValueError):
    """A config cannot be used. The message names the file, line and key."""

    __module__ = "dlinspect"


class InspectWarning(UserWarning):
    """Something is not logged as asked. Training goes on."""

    __module__ = "dlinspect"


def warn(messages: Iterable[str]) -> None:
    """Warns at the user's own line, which may lie above an optimizer's or a scaler's frames."""
    for message in messages:
        level = 1
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__package__", "") and _is_library(frame):
            level += 1
            frame = frame.f_back
        warnings.warn(message, InspectWarning, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals["__package__"].partition(".")[0] in ("dlinspect", "torch")
