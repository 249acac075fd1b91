"""The hooks around one layer's forward. See Note [What Dynamo may see]."""

from typing import Any

import torch
from torch import Tensor, nn

from dlinspect import _traced_gradients
from dlinspect._gradients import EagerGradients
from dlinspect._module_hooks import Hook, ModuleHooks
from dlinspect._native import native
from dlinspect._observer import Observer
from dlinspect._passes import Passes
from dlinspect._tensors import first_floating, replaced


def _wanted(slot: Observer | None) -> Observer | None:
    return slot if slot is not None and slot.wants_call() else None


def _has_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Layer(Hook):
    """Python here is for Dynamo to trace. Calls that run eagerly go to `eager`."""

    def __init__(
        self, slots: dict[str, Observer], passes: Passes, eager: native.EagerLayer
    ) -> None:
        self.activation = slots.get("activation")
        self.output = slots.get("output")
        self.gradient = slots.get("gradient")
        self.dgrad = slots.get("dgrad")
        self.passes = passes
        self.eager = eager


class _BeforeForward(_Layer):
    """Sees the input before the layer can overwrite it."""

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None, /) -> Any:
        if not torch.compiler.is_compiling():
            self.eager.enter(args, kwargs)
            return None
        activation, dgrad = _wanted(self.activation), _wanted(self.dgrad)
        if (activation is None and dgrad is None) or not self.passes.counts():
            return None
        x = first_floating((args, kwargs))
        if activation is not None and x is not None:
            activation.observe(x, True)
        if dgrad is None or x is None or not _has_gradient(x):
            return None
        alias = _traced_gradients.watch_input(module, x, dgrad)
        return replaced(args, x, alias), replaced(kwargs, x, alias)


class _AfterForward(_Layer):
    def __call__(self, module: nn.Module, args: Any, result: Any = None, /) -> None:
        if not torch.compiler.is_compiling():
            self.eager.leave(module, args, result)
            return
        output, gradient = _wanted(self.output), _wanted(self.gradient)
        if (output is None and gradient is None) or not self.passes.counts():
            return
        y = first_floating(result)
        if output is not None and y is not None:
            output.observe(y, True)
        if gradient is not None and y is not None and _has_gradient(y):
            _traced_gradients.watch_output(y, args, gradient)


class WithWeights(Hook):
    """Sees parameters as the forward does: whole, where FSDP holds only shards between calls."""

    def __init__(self, observers: dict[str, Observer], passes: Passes) -> None:
        self.observers = observers
        self.passes = passes

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None, /) -> None:
        for name, observer in self.observers.items():
            if observer.wants_call() and self.passes.counts():
                observer.observe(getattr(module, name), True)


def hook_layer(
    hooks: ModuleHooks,
    module: nn.Module,
    slots: dict[str, Observer],
    passes: Passes,
    gradients: EagerGradients,
) -> None:
    eager = native.EagerLayer(slots, passes, gradients, type(module) is nn.Linear)
    if "dgrad" in slots:
        gradients.layers.append(eager)
    if slots.keys() & {"activation", "dgrad"}:
        hooks.before(module, _BeforeForward(slots, passes, eager))
    if slots.keys() & {"output", "gradient", "dgrad"}:
        hooks.after(module, _AfterForward(slots, passes, eager))
