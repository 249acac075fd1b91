"""A slot, as hooks see it. See Note [What Dynamo may see]."""

import torch
from torch import Tensor

from dlinspect import _placement
from dlinspect._native import native
from dlinspect._observer import Observer, OpCall
from dlinspect._scaling import Control

_observe_plain = native.observe_plain
_observe = torch.ops.dlinspect.observe.default
_observe_cast = torch.ops.dlinspect._observe_cast.default


class Slot(Observer):
    def __init__(
        self,
        capture: native.Capture,
        index: int,
        label: str,
        device: torch.device,
        refusals: dict[str, str],
        merges: bool,
    ) -> None:
        super().__init__(label, refusals)
        self.capture = capture
        self.index = index
        self.cast = 0
        self.move(device)
        self.due = capture.is_due(index)
        self.merges = merges
        self.placed = False
        self.control = Control()

    def measure(self, cast: native.Cast, control: Control) -> None:
        """Makes this the slot of a cast's errors."""
        self.cast, self.control = cast.key, control
        self.plain_state = None if self.cast else self.state

    def observe(self, x: Tensor, fwd: bool) -> None:
        if not (torch.compiler.is_compiling() or self.cast) and _observe_plain(x, self.state, fwd):
            return
        if _placement.is_dtensor(x) and self.merges:
            if not torch.compiler.is_compiling() and not self.placed:
                self.placed = True
                self.capture.set_placed(self.index)
            if _placement.is_later_replica(x):
                return
        self.observe_copy(x, fwd)

    def observe_copy(self, x: Tensor, fwd: bool) -> None:
        if torch.compiler.is_compiling() or self.cast or not _observe_plain(x, self.state, fwd):
            Observer.observe_copy(self, x, fwd)

    def take(self, x: Tensor, fwd: bool) -> None:
        state = self.state
        if not torch.compiler.is_compiling() and state.device != x.device and not x.is_meta:
            state = self.move(x.device)
        if self.cast:
            _observe_cast(x, state, self.cast, self.control.value, fwd)
        else:
            _observe(x, state, fwd)

    def calls_on_gradient(self) -> list[OpCall]:
        if not self.cast:
            return [("observe", (self.state, False), self.merges)]
        return [("_observe_cast", (self.state, self.cast, self.control.value, False), self.merges)]

    def move(self, device: torch.device) -> Tensor:
        state = self.state = self.capture.state(self.index, device)
        self.plain_state = None if self.cast else state
        self.on_gpu = device.type == "cuda"
        return state
