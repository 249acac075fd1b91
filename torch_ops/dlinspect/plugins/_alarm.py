"""Names the first tensor with a NaN or an infinity that this rank hands over."""

import logging

from torch import Tensor

from dlinspect._native import native
from dlinspect._world import global_rank
from dlinspect.plugins._gauges import Gauge
from dlinspect.plugins.logging import get_logger


class NonFiniteAlarm:
    def __init__(self) -> None:
        self._has_sounded = False
        self._waiting: list[tuple[Gauge, Tensor, int]] = []

    def check(self, gauge: Gauge, reading: native.Reading) -> None:
        """Before any merge. A GPU's readings wait, in order, for `check_waiting`."""
        if not self._has_sounded:
            self._waiting.append((gauge, reading.words, reading.step))
            if reading.words.is_cpu:
                self.check_waiting()

    def check_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for gauge, words, step in waiting:
            if not gauge.meter.is_finite(words.cpu()):
                self._has_sounded = True
                get_logger().log_message(
                    f"the first NaN or infinity on rank {global_rank()} is in the "
                    f'{gauge.key.tensor} of "{gauge.key.layer}", at iteration {step}',
                    level=logging.WARNING,
                )
                return
