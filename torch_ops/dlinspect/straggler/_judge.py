"""The detection rule, for times from anywhere."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dlinspect._arguments import whole_number
from dlinspect.straggler import _options
from dlinspect.straggler._core import core


def _dense_floats(values: Any) -> Tensor:
    return torch.as_tensor(values, device="cpu").detach().float().contiguous()


class Judge:
    """Names the ranks that stay slower than their group by more than chance explains.

    Args:
        ranks: How many there are.
        groups: An integer for each rank, such as its pipeline stage. Ranks are compared only with
            those that have the same.
        threshold: A rank is named too if its group's median time divided by its own stays under
            this for three reports.
    """

    def __init__(
        self, ranks: int, groups: Iterable[int] | Tensor | None = None, threshold: float = 0.7
    ) -> None:
        ranks = whole_number("ranks", ranks, lowest=1)
        if isinstance(groups, Tensor):
            groups = groups.tolist()
        given = [0] * ranks if groups is None else groups
        labels = [whole_number("a label in groups", label) for label in given]
        if len(labels) != ranks:
            raise ValueError(f"groups has {len(labels)} labels; pass one for each of {ranks} ranks")
        self._judge = core.Judge(labels, _options.threshold("threshold", threshold))

    def update(self, own_time: Tensor, work: Tensor | None = None) -> list[int]:
        """Takes one report, and returns the ranks that are slow now, in rising order.

        Args:
            own_time: [ranks, steps], in any unit and without waiting. NaN marks a missing step.
            work: [ranks, steps], such as tokens, if steps differ in size.
        """
        units = None if work is None else _dense_floats(work)
        return self._judge.update(_dense_floats(own_time), units)
