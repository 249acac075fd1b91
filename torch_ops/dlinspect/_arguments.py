"""Checks numbers where they are given, and not minutes later on a cluster."""

import math
import operator
from numbers import Real
from typing import Any

# The core holds 64 bits, and must be able to count on from any of these.
_LIMIT = 2**62


def whole_number(name: str, value: Any, lowest: int = -_LIMIT, meaning: str = "") -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a whole number") from None
    if not lowest <= number < _LIMIT:
        bound = f"{lowest} or more" if number < lowest else "less than 2**62"
        raise ValueError(f"{name} is {number}; pass {meaning or bound}")
    return number


def start_step(value: Any) -> int:
    return whole_number("start_step", value, 0, "0 for a new run, or the step to resume at")


def non_negative(name: str, value: Any, meaning: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; pass {meaning}")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{name} is {value}; pass {meaning}")
    return float(value)
