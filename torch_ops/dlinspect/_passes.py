"""Tells training passes from evaluation."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from dlinspect._module_hooks import Hook


class Passes:
    """A pass is evaluation if gradients are off on entry to the root.

    `module.training` says nothing (pretrained models load in eval mode), and nor does grad mode at
    a layer (reentrant checkpoints and frozen parts turn it off), unless the root was bypassed.
    """

    def __init__(self) -> None:
        self.enclosing: tuple[bool, ...] = ()
        self.declared: tuple[bool, ...] = ()
        # Two flags, so that compiled code with gradients on depends only on `evaluating`, which is
        # the same in a forward and in its recomputation outside the root.
        self.evaluating = False
        self.training = False
        self.has_trained = False

    def enter(self, training: bool) -> None:
        if training:
            self.has_trained = True
        self._set((*self.enclosing, training and self.declared != (False,)))

    def leave(self) -> None:
        self._set(self.enclosing[:-1])

    def reset(self) -> None:
        """KeyboardInterrupt skips the hook that would leave."""
        self._set(self.declared)

    def declare(self, training: bool) -> None:
        """For a framework that knows what it is running, whichever module it calls."""
        self.declared = (training,)
        self.reset()

    def _set(self, enclosing: tuple[bool, ...]) -> None:
        self.enclosing = enclosing
        self.training = len(enclosing) > 0 and enclosing[-1]
        self.evaluating = len(enclosing) > 0 and not enclosing[-1]

    def counts(self) -> bool:
        """Whether the call of a layer that is under way belongs in the log."""
        if self.evaluating or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return False
        return torch.is_grad_enabled() or self.training


def _is_pipeline_rehearsal() -> bool:
    """PipelineStage first runs a forward and backward just to learn shapes, with gradients on.

    It gives no sign of that but its place on the stack.
    """
    if torch.compiler.is_compiling() or "torch.distributed.pipelining" not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_forward_metadata_inference":
        frame = frame.f_back
    return frame is not None


class EnterRoot(Hook):
    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None, /) -> None:
        if not torch.compiler.is_exporting():
            self.passes.enter(torch.is_grad_enabled() and not _is_pipeline_rehearsal())


class LeaveRoot(Hook):
    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def __call__(self, module: nn.Module, args: Any, output: Any = None, /) -> None:
        if not torch.compiler.is_exporting():
            self.passes.leave()
