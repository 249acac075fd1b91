"""Adapters from a finished step to each kind of logger."""

import inspect
import math
import sys
from typing import Any

from dlinspect._native import native


class Sink:
    """Any object with `log_scalar(name, value, iteration)`."""

    # Whether the logger has state that the user's own calls depend on, and so must not be called
    # from another thread.
    on_training_thread = False

    def __init__(self, logger: Any) -> None:
        self.logger = logger
        self.failed = False

    def write(self, step: native.Step) -> None:
        for name, value in step.scalars(with_histogram_bins=True).items():
            self.logger.log_scalar(name, value, step.number)

    def flush(self) -> None:
        if callable(getattr(self.logger, "flush", None)):
            self.logger.flush()


def _add_histograms(writer: Any, step: native.Step) -> None:
    for name, (lowest, counts) in step.histograms().items():
        centers = [lowest + index + 0.5 for index in range(len(counts))]
        writer.add_histogram_raw(
            name,
            min=lowest,
            max=lowest + len(counts),
            num=sum(counts),
            sum=math.fsum(n * x for n, x in zip(counts, centers, strict=True)),
            sum_squares=math.fsum(n * x * x for n, x in zip(counts, centers, strict=True)),
            bucket_limits=[center + 0.5 for center in centers],
            bucket_counts=counts,
            global_step=step.number,
        )


def _wandb_histograms(step: native.Step) -> dict[str, Any]:
    histogram = sys.modules["wandb"].Histogram
    return {
        name: histogram(np_histogram=(counts, list(range(lowest, lowest + len(counts) + 1))))
        for name, (lowest, counts) in step.histograms().items()
    }


class _TensorBoard(Sink):
    def write(self, step: native.Step) -> None:
        draws_histograms = hasattr(self.logger, "add_histogram_raw")
        for name, value in step.scalars(with_histogram_bins=not draws_histograms).items():
            self.logger.add_scalar(name, value, step.number)
        if draws_histograms:
            _add_histograms(self.logger, step)


class _Wandb(Sink):
    """wandb drops whatever is logged for a step before its newest.

    Our values arrive late, so they join the user's current row and carry their own x axis. They
    never move wandb past the training step, which would drop the user's values instead.
    """

    on_training_thread = True
    _AXIS = "dlinspect_step"

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._defined: set[str] = set()
        self._last_step = self._last_row = -1

    def write(self, step: native.Step) -> None:
        run = self.logger.run if inspect.ismodule(self.logger) else self.logger
        if run is None:
            raise RuntimeError("wandb.init() has not been called")
        is_real = "wandb" in sys.modules
        values: dict[str, Any] = dict(step.scalars(with_histogram_bins=not is_real))
        values.update(_wandb_histograms(step) if is_real else {})
        for name in values.keys() - self._defined:
            run.define_metric(name, step_metric=self._AXIS)
            self._defined.add(name)
        free_row = self._last_row + (step.number != self._last_step)
        self._last_step, self._last_row = step.number, max(step.number, run.step, free_row)
        run.log({**values, self._AXIS: step.number}, step=self._last_row)

    def flush(self) -> None:
        """wandb sends in the background, and finishes with the run."""


class _Lightning(Sink):
    on_training_thread = True

    def write(self, step: native.Step) -> None:
        writer = getattr(self.logger, "experiment", None)
        draws_histograms = hasattr(type(writer), "add_histogram_raw")
        self.logger.log_metrics(step.scalars(with_histogram_bins=not draws_histograms), step.number)
        if draws_histograms:
            _add_histograms(writer, step)

    def flush(self) -> None:
        """The trainer saves its loggers."""


def sink_for(logger: Any) -> Sink:
    for method, sink in (
        ("log_scalar", Sink),
        ("add_scalar", _TensorBoard),
        ("define_metric", _Wandb),
        ("log_metrics", _Lightning),
    ):
        if callable(getattr(logger, method, None)):
            return sink(logger)
    raise TypeError(
        f"loggers holds {logger!r}; pass a TensorBoard SummaryWriter, a wandb run, a Lightning "
        "logger, or an object with log_scalar(name, value, iteration)"
    )
