"""The object that ends steps, and owns all that `attach` sets up."""

import atexit
import os
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlinspect._compile import HookGuards
from dlinspect._errors import warn
from dlinspect._loggers import Loggers
from dlinspect._native import native
from dlinspect._parameters import BackwardEnd
from dlinspect._ranks import Ranks
from dlinspect._sinks import Sink
from dlinspect._step_hooks import OptimizerHooks, ScalerHook
from dlinspect._watch import Watch


def _finish(capture: native.Capture, loggers: Loggers, guards: HookGuards, owner: int) -> None:
    if os.getpid() != owner:
        return
    guards.remove()
    capture.flush()
    capture.close()
    loggers.join()
    loggers.flush()
    warn([*capture.take_warnings(), *loggers.warnings])


class Inspector:
    """Watches a model. Made by `attach`; also a context manager that closes it."""

    __module__ = "dlinspect"

    def __init__(self, capture: native.Capture, ranks: Ranks, sinks: list[Sink]) -> None:
        self._capture = capture
        self._first_step = capture.step
        self._watch = Watch(capture, ranks)
        self._loggers = Loggers(capture, sinks)
        self._undo = ExitStack()
        self._automatic = False
        self._backward_end: BackwardEnd | None = None
        self._scaler: ScalerHook | None = None
        self._ended_since_update = False
        self._scale_before_update: Tensor | None = None
        self._warned: set[str] = set()

        # Also runs if the inspector is dropped. Its own atexit entry puts it before the exit
        # handlers of the loggers, which were made earlier.
        self._finish = weakref.finalize(
            self, _finish, capture, self._loggers, HookGuards(), os.getpid()
        )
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

        With several ranks, all must call it. With `optimizer=` it is called for you.
        """
        if not self._finish.alive:
            raise RuntimeError("this inspector is closed; call dlinspect.attach again")
        if self._automatic:
            self._warn_once("manual", "inspector.step() does nothing: optimizer= ends each step")
        else:
            self._end_step()

    def flush(self) -> None:
        """Returns when all finished steps are in the record and the loggers have had them."""
        if self._finish.alive:
            self._capture.flush()
            self._loggers.flush()
            self._report()

    def close(self) -> None:
        """Flushes, and restores the model. An unfinished step is dropped."""
        if not self._finish.alive:
            return
        self._undo.close()
        atexit.unregister(self._finish)
        self._finish()
        warn(self._watch.take_warnings())
        if self._watch.passes.has_trained and self.current_step == self._first_step:
            self._warn_once(
                "no step",
                "nothing was logged, because no step ended; call inspector.step() after backward, "
                "or pass optimizer= to attach",
            )

    def __enter__(self) -> "Inspector":
        return self

    def __exit__(self, exception_type: type | None, *details: object) -> None:
        if exception_type is not None:
            self._watch.passes.has_trained = False  # the exception explains an empty log
        self.close()

    def _install(
        self,
        roots: list[nn.Module],
        model: native.Model,
        selection: native.Selection,
        optimizer: torch.optim.Optimizer | None,
        scaler: Any,
    ) -> None:
        self._undo.callback(self._watch.remove)
        self._watch.install(model, selection)
        if self._watch.parameters.gradients and (optimizer or scaler):
            self._backward_end = BackwardEnd(self._watch.parameters, roots)
            self._undo.callback(self._backward_end.remove)
        if optimizer is not None:
            self._automatic = True
            self._undo.callback(OptimizerHooks(optimizer, self._end_step, self._discard).remove)
        if scaler is not None:
            self._scaler = ScalerHook(scaler, self._before_scaler_update)
            self._undo.callback(self._scaler.remove)

    def _end_step(self) -> None:
        parameters = self._watch.parameters
        parameters.observe_weights()
        if not parameters.has_gradients and parameters.observe_gradients() and self._backward_end:
            self._backward_end.rehook()
            self._warn_once(
                "no backward",
                f"step {self.current_step} had gradients but no backward was seen, so wgrad was "
                "read after any clipping or unscaling; attach after the parameters are final",
            )
        scale, self._scale_before_update = self._scale_before_update, None
        self._ended_since_update = scale is None
        if scale is None and self._scaler is not None:
            scale = self._scaler.scale()
        self._watch.begin_step(self._capture.end_step(scale))
        self._loggers.deliver_one_step()
        self._report()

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
        from_loggers = self._loggers.warnings
        messages = [*self._watch.take_warnings(), *self._capture.take_warnings()]
        warn([*messages, *(from_loggers.popleft() for _ in range(len(from_loggers)))])

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn([message])
