"""Observes weights and their accumulated gradients, once per step."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dlinspect._gradients import after_this_backward
from dlinspect._native import native
from dlinspect._ranks import Ranks
from dlinspect._slot import Slot


@dataclass
class ParameterSlot:
    slot: Slot
    module: nn.Module
    name: str

    def parameter(self) -> Tensor | None:
        # Looked up each time: FSDP and `load_state_dict(assign=True)` replace parameters.
        table = self.module._parameters
        parameter = table[self.name] if self.name in table else None  # noqa: SIM401
        if parameter is None or getattr(parameter, "_fsdp_flattened", False):
            self.slot.refuse(
                "the parameter is gone or flattened (FSDP1 does that; use fully_shard)"
            )
            return None
        return None if nn.parameter.is_lazy(parameter) else parameter


def _gradient_of(parameter: Tensor) -> Tensor | None:
    # Megatron accumulates into a float32 buffer of its own.
    main_grad: Tensor | None = getattr(parameter, "main_grad", None)
    return main_grad if main_grad is not None else parameter.grad


class Parameters:
    def __init__(self, capture: native.Capture, ranks: Ranks) -> None:
        self.weights: list[ParameterSlot] = []
        self.gradients: list[ParameterSlot] = []
        self.has_gradients = False  # of this step, taken when a backward ended
        self._capture = capture
        self._ranks = ranks

    def wants_gradients(self) -> bool:
        return any(entry.slot.wanted() for entry in self.gradients)

    def observe_weights(self) -> None:
        self._observe(self.weights, lambda parameter: parameter)

    def observe_gradients(self) -> bool:
        """Replaces what an earlier backward left. Returns whether there was any gradient."""
        if self.has_gradients:
            self._capture.clear_weight_gradients()
        self.has_gradients = True
        return self._observe(self.gradients, _gradient_of)

    def _observe(
        self, entries: list[ParameterSlot], pick: Callable[[Tensor], Tensor | None]
    ) -> bool:
        found = False
        for entry in entries:
            parameter = entry.parameter() if entry.slot.wanted() else None
            x = None if parameter is None else pick(parameter)
            if parameter is None or x is None:
                continue
            found = True
            entry.slot.observe_copy(x, False)
            if entry.slot.merges:
                self._capture.set_copy(entry.slot.index, self._ranks.copy_of(parameter, x))
        return found


class BackwardEnd:
    """Takes the weight gradients at the end of each backward.

    By the time an optimizer steps they have been clipped, and one NaN has spread to every layer.
    Nothing says which backward of a step is the last, so each replaces the one before.
    """

    def __init__(self, parameters: Parameters, roots: list[nn.Module]) -> None:
        self._parameters = parameters
        self._roots = roots
        self._handles: list[RemovableHandle] = []
        # Alive for as long as the engine holds the callback, so a failed backward resets it too.
        self._queued: Callable[[], object] = lambda: None
        self.rehook()

    def rehook(self) -> None:
        """Hooks all parameters: the first to fire is then outside any reentrant checkpoint."""
        self.remove()
        # Weak, because the garbage collector cannot see a cycle through autograd.
        method = weakref.WeakMethod(self._on_accumulated)

        @torch.compiler.disable
        def hook(parameter: Tensor) -> None:
            on_accumulated = method()
            if on_accumulated is not None:
                on_accumulated()

        for parameter in {p: None for root in self._roots for p in root.parameters()}:
            if (
                parameter.requires_grad
                and parameter.is_leaf
                and not nn.parameter.is_lazy(parameter)
            ):
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_accumulated(self) -> None:
        if self._queued() is not None or not self._parameters.wants_gradients():
            return

        def observe() -> None:
            self._queued = lambda: None
            self._parameters.observe_gradients()

        # DDP and FSDP finish their reductions in callbacks that may be queued after ours.
        def go_last() -> None:
            after_this_backward(observe)

        self._queued = weakref.ref(go_last)
        after_this_backward(go_last)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
