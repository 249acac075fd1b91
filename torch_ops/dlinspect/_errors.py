"""What dlinspect raises and warns with."""

import warnings
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType

from dlinspect._stack import callers


class ConfigError(ValueError):
    """A config cannot be used. The message names the file, line and key."""

    __module__ = "dlinspect"


class InspectWarning(UserWarning):
    """Something is not logged as asked. Training goes on."""

    __module__ = "dlinspect"


def warn(messages: Iterable[str]) -> None:
    """Warns at the user's own line, which may lie above an optimizer's or a scaler's frames."""
    for message in messages:
        level = 2 + len(list(takewhile(_is_library, callers())))
        warnings.warn(message, InspectWarning, stacklevel=level)


def _is_library(frame: FrameType) -> bool:
    return (frame.f_globals.get("__package__") or "").partition(".")[0] in ("dlinspect", "torch")
