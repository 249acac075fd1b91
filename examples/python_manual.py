"""Real text that needs no download: the language reference behind Python's `help()`."""

from pydoc_data.topics import topics

import torch
from torch import Tensor


def text() -> str:
    return " ".join(" ".join(topics.values()).split())


def as_bytes() -> Tensor:
    return torch.tensor(list(text().encode()))


def sample(tokens: Tensor, rows: int, length: int) -> Tensor:
    starts = torch.randint(len(tokens) - length, (rows, 1))
    return tokens[starts + torch.arange(length)]
