"""A slot, as hooks see it.

Note [What Dynamo may see]: compiled code must not depend on a layer's name, a slot's index or the
step, or it is compiled again for each of them. So a hook holds its state tensor itself, the gate
inside that tensor decides whether to count, and all else hides behind `is_compiling()`.
"""

import torch
from torch import Tensor

from dlinspect import _placement
from dlinspect._errors import warn
from dlinspect._native import native
from dlinspect._tensors import stored_values

_observe = torch.ops.dlinspect.observe.default

_PARTIAL = (
    "it is a DTensor with a Partial placement, whose statistics would need a collective of their "
    "own; select a tensor after the reduction"
)


@torch.compiler.assume_constant_result
def _warn_of_partial_while_compiling() -> None:
    warn([f"a tensor of a compiled layer is not logged: {_PARTIAL}"])


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Slot:
    def __init__(
        self,
        capture: native.Capture,
        index: int,
        label: str,
        device: torch.device,
        refusals: dict[str, str],
        merges: bool,
    ) -> None:
        self.capture = capture
        self.index = index
        self.label = label
        self.state = capture.state(index, device)
        self.on_gpu = device.type == "cuda"
        self.due = capture.is_due(index)
        self.refusals = refusals  # label -> reason, shared by all slots
        self.refused = False
        self.merges = merges
        self.placed = False

    def wanted(self) -> bool:
        """Whether to call `observe`. Code that is being recorded must do so on every step."""
        if torch.compiler.is_compiling():
            return True
        return self.due or (self.on_gpu and torch.cuda.is_current_stream_capturing())

    def observe(self, x: Tensor, fwd: bool) -> None:
        """Merges in a tensor that is pooled over calls and ranks."""
        if _placement.is_dtensor(x) and self.merges:
            if not torch.compiler.is_compiling() and not self.placed:
                self.placed = True
                self.capture.set_placed(self.index)
            if _placement.is_later_replica(x):
                return
        self.observe_copy(x, fwd)

    def observe_copy(self, x: Tensor, fwd: bool) -> None:
        """Merges in this rank's part of `x`, even if other ranks hold the same."""
        if _placement.is_dtensor(x):
            if _placement.is_partial(x):
                if torch.compiler.is_compiling():
                    _warn_of_partial_while_compiling()
                else:
                    self.refuse(_PARTIAL)
                return
            x = _placement.local_part(x)
        if torch.compiler.is_compiling():
            _observe(x.detach(), self.state, fwd)
            return
        try:
            state = self.state
            if state.device != x.device and not x.is_meta:
                state = self.move(x.device)
            _observe(stored_values(x), state, fwd)
        except Exception as error:  # no tensor is worth a training run
            self.refuse(str(error).partition("\n")[0])

    def move(self, device: torch.device) -> Tensor:
        state = self.state = self.capture.state(self.index, device)
        self.on_gpu = device.type == "cuda"
        return state

    def on_gradient(self, gradient: Tensor) -> Tensor:
        """A tensor hook. Compiled autograd needs it to return its gradient."""
        if gradient is not None:
            self.observe(gradient, False)
        return gradient

    def refuse(self, reason: str) -> None:
        if not self.refused:
            self.refused = True
            self.refusals[self.label] = reason
