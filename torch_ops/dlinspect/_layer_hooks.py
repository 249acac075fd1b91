"""The hooks around one layer's forward. See Note [What Dynamo may see]."""

from typing import Any

import torch
from torch import Tensor, nn

from dlinspect._gradients import EagerGradients
from dlinspect._module_hooks import Hook, ModuleHooks
from dlinspect._passes import Passes
from dlinspect._slot import Slot
from dlinspect._tensors import first_floating, replaced


def _wanted(slot: Slot | None) -> Slot | None:
    return slot if slot is not None and slot.wanted() else None


def _watch_compiled(y: Tensor, x: Tensor | None, slot: Slot) -> None:
    """A trace cannot ask later whether `y` was written to; see Note [Views written in place].

    So it hooks the base whenever that is `y` in another shape, and not an input with other users.
    """
    base = y._base
    if (
        base is not None
        and not base.is_leaf
        and (x is None or x is y or (base is not x and base is not x._base))
        and base.shape[-1:] == y.shape[-1:]
        and base.numel() == y.numel()
        and base.is_contiguous()
        and y.is_contiguous()
    ):
        y = base
    if not y.is_leaf:
        y.register_hook(slot.on_gradient)


class _Layer(Hook):
    def __init__(self, slots: dict[str, Slot], passes: Passes, gradients: EagerGradients) -> None:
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
            # A trace has no nodes to inspect, so the layer gets an alias with its own gradient.
            alias = x.clone() if getattr(module, "inplace", False) else x.view_as(x)
            alias.register_hook(dgrad.on_gradient)
            return replaced(args, x, alias), replaced(kwargs, x, alias)
        return None


class _AfterForward(_Layer):
    def __call__(self, module: nn.Module, args: Any, result: Any = None, /) -> None:
        output, gradient = _wanted(self.output), _wanted(self.gradient)
        dgrad = None if torch.compiler.is_compiling() else _wanted(self.dgrad)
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
            if not torch.compiler.is_compiling():
                self.gradients.watch(y, gradient)
            else:
                _watch_compiled(y, first_floating(args), gradient)


def hook_layer(
    hooks: ModuleHooks,
    module: nn.Module,
    slots: dict[str, Slot],
    passes: Passes,
    gradients: EagerGradients,
) -> None:
    if slots.keys() & {"activation", "dgrad"}:
        hooks.before(module, _BeforeForward(slots, passes, gradients))
    if slots.keys() & {"output", "gradient", "dgrad"}:
        hooks.after(module, _AfterForward(slots, passes, gradients))
