"""Whatever hooks hand a tensor to.

Note [What Dynamo may see]: compiled code must not depend on a layer's name, a slot's index or the
step, or it is compiled again for each of them. So an observer holds its state tensor itself, what
is inside that tensor decides whether to count, and all else hides behind `is_compiling()`.
"""

from typing import Any

import torch
from torch import Tensor

from dlinspect import _placement
from dlinspect._compile import is_exporting, refuse_in_pure_region
from dlinspect._errors import warn
from dlinspect._tensors import stored_values

# One of our ops, its arguments after the tensor, and whether a DTensor counts on one replica only.
OpCall = tuple[str, tuple[Any, ...], bool]

_TRANSFORMED = "calls inside a torch.func transform, such as vmap or grad, cannot be observed"
_PARTIAL = (
    "it is a DTensor with a Partial placement, whose statistics would need a collective of their "
    "own; select a tensor after the reduction"
)


@torch.compiler.assume_constant_result
def warn_of_partial_while_compiling() -> None:
    warn([f"a tensor of a compiled layer is not logged: {_PARTIAL}"])


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Observer:
    # No tensor is worth a training run, so by default a failure becomes a warning.
    tolerated: tuple[type[Exception], ...] = (Exception,)

    def __init__(self, label: str, refusals: dict[str, str]) -> None:
        self.label = label
        self.refusals = refusals  # label -> reason, shared by all observers
        self.refused = False
        self.due = True
        self.on_gpu = False
        self.plain_state: Tensor | None = None  # set if a native hook may observe straight into it

    def take(self, x: Tensor, fwd: bool) -> None:
        """Gets this rank's elements as a plain tensor. `fwd` is as for the op `observe`."""
        raise NotImplementedError

    def wanted(self) -> bool:
        """Whether to call `observe`. Code that is being recorded must do so on every step."""
        if torch.compiler.is_compiling():
            return True
        return self.due or (self.on_gpu and torch.cuda.is_current_stream_capturing())

    def wants_call(self) -> bool:
        """Whether the call of a layer that is under way is wanted, and can be observed."""
        if not self.wanted():
            return False
        if torch.compiler.is_compiling():
            return not (is_exporting() or refuse_in_pure_region())
        if torch._C._are_functorch_transforms_active():
            self.refuse(_TRANSFORMED)
            return False
        return True

    def observe(self, x: Tensor, fwd: bool) -> None:
        """Takes a tensor that is pooled over calls and ranks."""
        self.observe_copy(x, fwd)

    def observe_copy(self, x: Tensor, fwd: bool) -> None:
        """Takes this rank's part of `x`, even if other ranks hold the same."""
        if _placement.is_dtensor(x):
            if _placement.is_partial(x):
                if torch.compiler.is_compiling():
                    warn_of_partial_while_compiling()
                else:
                    self.refuse(_PARTIAL)
                return
            x = _placement.local_part(x)
        if torch.compiler.is_compiling():
            self.take(x.detach(), fwd)
            return
        try:
            self.take(stored_values(x), fwd)
        except self.tolerated as error:
            self.refuse(str(error).partition("\n")[0])

    def on_gradient(self, gradient: Tensor) -> Tensor:
        """A tensor hook. Compiled autograd needs it to return its gradient."""
        if gradient is not None:
            self.observe(gradient, False)
        return gradient

    def calls_on_gradient(self) -> list[OpCall]:
        """What a compiled `on_gradient` comes to, for where Dynamo cannot trace a hook."""
        raise NotImplementedError

    def refuse(self, reason: str) -> None:
        if not self.refused:
            self.refused = True
            self.refusals[self.label] = reason


class _Several(Observer):
    def __init__(self, observers: list[Observer]) -> None:
        super().__init__(observers[0].label, observers[0].refusals)
        self.observers = tuple(observers)

    def wanted(self) -> bool:
        return torch.compiler.is_compiling() or any(one.wanted() for one in self.observers)

    def observe(self, x: Tensor, fwd: bool) -> None:
        for observer in self.observers:
            if observer.wanted():
                observer.observe(x, fwd)

    def calls_on_gradient(self) -> list[OpCall]:
        return [call for observer in self.observers for call in observer.calls_on_gradient()]


def as_one(observers: list[Observer]) -> Observer:
    return observers[0] if len(observers) == 1 else _Several(observers)
