"""The Python call stack, for what PyTorch tells a hook in no other way."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """The frames around the one that iterates, innermost first."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def callers_in(module: str) -> list[FrameType]:
    if module not in sys.modules:
        return []
    return [frame for frame in callers() if frame.f_globals.get("__name__") == module]
