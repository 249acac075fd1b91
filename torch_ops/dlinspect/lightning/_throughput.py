"""`ThroughputMeter` as a callback."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dlinspect._throughput import ShapeSource, ThroughputMeter
from dlinspect.lightning._base import Callback, logging_step


class ThroughputCallback(Callback):
    """Logs `throughput/tokens_per_s`, `throughput/mfu` and their like every `log_every_n_steps`.

    They also appear in `trainer.callback_metrics`. Validation is left out of the step time.

    Args:
        model: As for `ThroughputMeter`; the LightningModule by default.
        size_of: Gives (sequences, tokens in each) for a batch of a form that is not recognised.
        **options: Passed to `ThroughputMeter`: `accelerator`, `peak_tflops`, `precision` and so on.
    """

    def __init__(
        self,
        model: ShapeSource = None,
        size_of: Callable[[Any], tuple[int, int]] | None = None,
        **options: Any,
    ) -> None:
        self._model = model
        self._size_of = size_of
        self._options = options
        self._meter: ThroughputMeter | None = None
        self._pause = ExitStack()
        self._step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A strategy with model parallelism tells its sampler how many replicas there are.
        sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        options = {"num_accelerators": trainer.world_size, "replicas": sampler.get("num_replicas")}
        model = pl_module if self._model is None else self._model
        self._meter = ThroughputMeter(model, **(options | self._options))
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._meter is None:
            return
        self._meter.add(batch if self._size_of is None else self._size_of(batch))
        if trainer.global_step == self._step:
            return  # gradients are still being accumulated
        previous, self._step = self._step, trainer.global_step
        metrics = {f"throughput/{name}": value for name, value in self._meter.step().items()}
        # `pl_module.log` would copy each value to the device, and so wait for it.
        trainer.callback_metrics.update({name: torch.tensor(x) for name, x in metrics.items()})
        every = trainer.log_every_n_steps
        if metrics and every and self._step // every > previous // every and trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=logging_step(trainer))

    def on_validation_start(self, *args: Any, **kwargs: Any) -> None:
        if self._meter is not None:
            self._pause.enter_context(self._meter.paused())

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        # Not at the validation's end, which is when checkpoints are saved.
        self._pause.close()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._pause.close()
        self._meter = None
