"""The hooks around one layer's forward. See Note [What Dynamo may see]."""

from typing import Any

import torch
from torch import Tensor, nn

from dlinspect import _traced_gradients
from dlinspect._compile import is_exporting, refuse_in_pure_region
from dlinspect._gradients import EagerGradients
from dlinspect._module_hooks import Hook, ModuleHooks
from dlinspect._observer import Observer
from dlinspect._passes import Passes
from dlinspect._tensors import first_floating, replaced, whole_base


def _wanted(slot: Observer | None) -> Observer | None:
    if slot is None or not slot.wanted():
        return None
    if torch.compiler.is_compiling():
        return None if is_exporting() or refuse_in_pure_region() else slot
    if torch._C._are_functorch_transforms_active():
        slot.refuse("calls inside a torch.func transform, such as vmap or grad, cannot be observed")
        return None
    return slot


def _is_view_of_input(y: Tensor, x: Tensor | None) -> bool:
    """Such an output's base has other users, whose gradients are not the output's."""
    base = y._base
    return base is not None and x is not None and x is not y and (base is x or base is x._base)


class _Layer(Hook):
    def __init__(
        self, slots: dict[str, Observer], passes: Passes, gradients: EagerGradients
    ) -> None:
        self.activation = slots.get("activation")
        self.output = slots.get("output")
        self.gradient = slots.get("gradient")
        self.dgrad = slots.get("dgrad")
        self.passes = passes
        self.gradients = gradients


class _BeforeForward(_Layer):
    """Sees the input before the layer can overwrite it."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None, /) -> Any:
        activation, dgrad = _wanted(self.activation), _wanted(self.dgrad)
        if (activation is None and dgrad is None) or not self.passes.counts():
            return None
        x = first_floating((args, kwargs))
        if activation is not None and x is not None:
            activation.observe(x, True)
        if dgrad is None:
            return None
        if not torch.compiler.is_compiling():
            self.gradients.enter_layer(x, dgrad)
        elif x is not None and x.requires_grad and torch.is_grad_enabled():
            alias = _traced_gradients.watch_input(module, x, dgrad)
            return replaced(args, x, alias), replaced(kwargs, x, alias)
        return None


class _AfterForward(_Layer):
    def __call__(self, module: nn.Module, args: Any, result: Any = None, /) -> None:
        output, gradient = _wanted(self.output), _wanted(self.gradient)
        is_compiling = torch.compiler.is_compiling()
        dgrad = None if is_compiling else _wanted(self.dgrad)
        if (output is None and gradient is None and dgrad is None) or not self.passes.counts():
            return
        y = first_floating(result)
        if dgrad is not None:
            self.gradients.leave_layer(result, y, dgrad)
        if y is None:
            return
        if output is not None:
            output.observe(y, True)
        if gradient is not None and y.requires_grad and torch.is_grad_enabled():
            is_borrowed = y._base is not None and _is_view_of_input(y, first_floating(args))
            if is_compiling:
                _traced_gradients.watch_output(y, gradient, is_borrowed)
            elif (
                type(module) is nn.Linear and type(y) is Tensor and len(module._forward_hooks) == 1
            ):
                # Nothing else uses the base of a Linear's output, so the cheap way is exact there.
                self.gradients.hook(whole_base(y, is_borrowed), gradient)
            else:
                self.gradients.watch(y, gradient, is_borrowed)


class WithWeights(Hook):
    """Sees parameters as the forward does: whole, where FSDP holds only shards between calls."""

    def __init__(self, observers: dict[str, Observer], passes: Passes) -> None:
        self.observers = observers
        self.passes = passes

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None, /) -> None:
        for name, observer in self.observers.items():
            if _wanted(observer) is not None and self.passes.counts():
                observer.observe(getattr(module, name), True)


def hook_layer(
    hooks: ModuleHooks,
    module: nn.Module,
    slots: dict[str, Observer],
    passes: Passes,
    gradients: EagerGradients,
) -> None:
    if slots.keys() & {"activation", "dgrad"}:
        hooks.before(module, _BeforeForward(slots, passes, gradients))
    if slots.keys() & {"output", "gradient", "dgrad"}:
        hooks.after(module, _AfterForward(slots, passes, gradients))
