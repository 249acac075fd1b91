"""The object that ends steps, and owns all that `attach` sets up."""

import atexit
import os
import sys
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dlinspect import _scalars
from dlinspect._alarm import AlarmHandler
from dlinspect._compile import HookGuards
from dlinspect._errors import NonFiniteError, NonFiniteWarning, warn
from dlinspect._loggers import Loggers
from dlinspect._native import native
from dlinspect._observer import is_capturing_graph
from dlinspect._sinks import Sink
from dlinspect._step_hooks import OptimizerHooks, ScalerHook
from dlinspect._watch import Watch


class _Ending:
    """What is done when an inspector is closed, dropped, or still open at exit."""

    def __init__(self, capture: native.Capture, watch: Watch, loggers: Loggers) -> None:
        self.expects_steps = True
        self._capture, self._watch, self._loggers = capture, watch, loggers
        self._first_step = capture.step
        self._guards = HookGuards()
        self._owner = os.getpid()

    def is_ours(self) -> bool:
        """Not in a forked child, which must leave the record and the other ranks alone."""
        return os.getpid() == self._owner

    def __call__(self) -> None:
        if not self.is_ours():
            return
        self._watch.remove()
        self._guards.remove()
        drained = self._capture.flush(is_last=True)
        self._capture.close()
        self._loggers.flush(drained)
        self._loggers.join()
        messages = [*self._watch.take_warnings(), *self._capture.take_warnings()]
        if self.expects_steps and self._capture.step == self._first_step:
            messages.append(
                "nothing was logged, because no step ended; keep the inspector and call its step() "
                "after backward, or pass optimizer= to attach"
                + (
                    ". The model is back in high precision"
                    if self._watch.experiment.linears
                    else ""
                )
            )
        warn(self._capture.take_origin_warnings(), NonFiniteWarning)
        warn([*messages, *self._loggers.warnings])


class Inspector:
    """Watches a model. Made by `attach`; also a context manager that closes it."""

    __module__ = "dlinspect"

    def __init__(
        self,
        capture: native.Capture,
        watch: Watch,
        sinks: list[Sink],
        on_alarm: AlarmHandler | None,
    ) -> None:
        self._on_alarm = on_alarm
        self._capture = capture
        self._watch = watch
        self._loggers = Loggers(capture, sinks)
        self._undo = ExitStack()
        self._automatic = False
        self._ended_by_hand = False
        self._scaler: ScalerHook | None = None
        self._ended_since_update = False
        self._scale_before_update: Tensor | None = None

        # Its own atexit entry puts it before the exit handlers of the loggers, made earlier.
        self._ending = _Ending(capture, watch, self._loggers)
        self._finish = weakref.finalize(self, self._ending)
        atexit.register(self._finish)

    @property
    def run_dir(self) -> Path:
        """The folder that holds this run's record."""
        return self._capture.run_folder

    @property
    def current_step(self) -> int:
        """The number of the step that is under way."""
        return self._capture.step

    @torch.compiler.disable
    def step(self) -> None:
        """Ends a step: call it after the last backward, before clipping and `optimizer.step()`.

        With several ranks, all must call it. With `optimizer=` it is called for you, and is needed
        only in an iteration that leaves out `optimizer.step()`.
        """
        self._require_open()
        if not self._automatic or self._watch.has_trained():
            self._end_step()
            self._ended_by_hand = True
            self._report()

    @torch.compiler.disable
    def log(self, name: str, value: float | Tensor, step: int | None = None) -> None:
        """Puts a scalar of your own, such as the loss, into the record. It never waits for a GPU.

        The value belongs to the step under way, so log it before that ends, or name an earlier
        `step`. Several values of one name in a step give their mean.
        """
        self._require_open()
        if is_capturing_graph():
            raise RuntimeError(
                "replays of a CUDA graph run no Python; call log() after each replay"
            )
        scalar = _scalars.as_scalar(_scalars.checked_name(name), value)
        self._capture.log(name, scalar, _scalars.checked_step(step, self.current_step))

    def flush(self) -> None:
        """Returns when all finished steps are in the record and the loggers have had them."""
        if self._finish.alive:
            self._loggers.flush(self._capture.flush())
            self._report()

    def state_dict(self) -> dict[str, Any]:
        """What a recipe carries from step to step, to be saved beside the model and optimizer."""
        return self._watch.experiment.scaling.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from `state_dict()`. Call it on every rank, between steps."""
        self._watch.experiment.scaling.load_state_dict(state)

    def close(self) -> None:
        """Flushes, and restores the model. An unfinished step is dropped.

        `on_nonfinite` takes effect here for the last steps, unless an exception is under way.
        """
        self._close(has_failed=sys.exc_info()[0] is not None)

    def __enter__(self) -> "Inspector":
        return self

    def __exit__(self, exception_type: type | None, *details: object) -> None:
        self._ending.expects_steps = exception_type is None  # an exception explains an empty log
        self._close(has_failed=exception_type is not None)

    def _close(self, has_failed: bool) -> None:
        try:
            if self._on_alarm and not has_failed and self._finish.alive and self._ending.is_ours():
                self._capture.check_alarm_at_end()
                self._report()
        finally:
            self._ending.expects_steps &= self._watch.has_trained()
            self._undo.close()
            atexit.unregister(self._finish)
            self._finish()

    def _require_open(self) -> None:
        if not self._finish.alive:
            raise RuntimeError("this inspector is closed; call dlinspect.attach again")

    def _follow(self, optimizer: torch.optim.Optimizer | None, scaler: Any) -> None:
        if optimizer is not None:
            self._automatic = True
            hooks = OptimizerHooks(optimizer, self._end_iteration, self._discard)
            self._undo.callback(hooks.remove)
            if self._watch.updates.slots:
                hooks.after_update(self._watch.updates.after_update)
        else:
            self._watch.updates.refuse_all()
        if scaler is not None:
            # An alarm waits for the update, so that whoever catches it finds the scaler ready.
            self._scaler = ScalerHook(scaler, self._before_scaler_update, self._report)
            self._undo.callback(self._scaler.remove)

    def _end_iteration(self) -> None:
        by_hand, self._ended_by_hand = self._ended_by_hand, False
        if not by_hand or self._watch.has_trained():
            self._end_step()
            self._report()
        self._watch.updates.before_update()

    def _end_step(self) -> None:
        if is_capturing_graph():
            raise RuntimeError(
                "a step cannot end inside a CUDA graph, whose replays run no Python; attach "
                "without optimizer=, and call inspector.step() after each replay"
            )
        self._watch.end_step()
        scale, self._scale_before_update = self._scale_before_update, None
        self._ended_since_update = scale is None
        if scale is None and self._scaler is not None:
            scale = self._scaler.scale()
        self._watch.begin_step(self._capture.end_step(scale))
        self._loggers.deliver_one_step()

    def _discard(self) -> None:
        self._capture.clear()
        self._watch.begin_step(schedule_changed=False)

    def _before_scaler_update(self, found_inf: Tensor | None) -> None:
        step = self.current_step - self._ended_since_update
        if self._automatic and not self._ended_since_update:
            self._end_step()  # the scaler has skipped the optimizer, and its hooks with it
        elif not self._ended_since_update and self._scaler is not None:
            scale = self._scaler.scale()
            self._scale_before_update = None if scale is None else scale.clone()
        self._ended_since_update = False
        if found_inf is not None:
            self._capture.note_skip(step, found_inf)

    def _report(self) -> None:
        alarm, origins = self._capture.take_alarm(), self._capture.take_origin_warnings()
        # The alarm tells of all ranks what the warning would of this one.
        warn([] if alarm else origins, NonFiniteWarning)
        from_loggers = self._loggers.warnings
        messages = [*self._watch.take_warnings(), *self._capture.take_warnings()]
        warn([*messages, *(from_loggers.popleft() for _ in range(len(from_loggers)))])
        if alarm and self._on_alarm is not None:
            self._capture.flush()  # a launcher may kill this rank as soon as another has ended
            self._on_alarm(NonFiniteError(*alarm))
