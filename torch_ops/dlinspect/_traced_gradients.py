"""Catches a layer's gradients in code that is being compiled. Dynamo traces this."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from dlinspect import _placement
from dlinspect._observer import Observer, OpCall, warn_of_partial_while_compiling
from dlinspect._tensors import first_floating

# Older versions, such as 2.11, turn a hook into a custom function of the tensor. Its result may not
# be written in place, and a hook on a view's base is lost.
_DYNAMO_KEEPS_HOOKS = find_spec("torch._higher_order_ops.register_hook") is not None


@torch.compiler.allow_in_graph
def _hook_unseen_by_dynamo(y: Tensor, call: OpCall) -> None:
    """AOTAutograd runs this, and so meets the hook when it traces the backward."""
    op, arguments, skips_replicas = call

    def hook(gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if _placement.is_dtensor(gradient):
            if skips_replicas and _placement.is_later_replica(gradient):
                return
            if _placement.is_partial(gradient):
                warn_of_partial_while_compiling()
                return
            gradient = _placement.local_part(gradient)
        getattr(torch.ops.dlinspect, op).default(gradient.detach(), *arguments)

    if y.requires_grad:
        y.register_hook(hook)


def _hook(y: Tensor, slot: Observer) -> None:
    if _DYNAMO_KEEPS_HOOKS:
        y.register_hook(slot.on_gradient)
        return
    for call in slot.calls_on_gradient():
        _hook_unseen_by_dynamo(y, call)


def _hook_whole_base(y: Tensor, slot: Observer, is_borrowed: bool = False) -> None:
    """Hooks the base if that is just `y` in another shape; see Note [Views written in place].

    A trace has no better way, since it cannot ask later whether `y` was written to.
    """
    base = y._base
    if (
        base is not None
        and not base.is_leaf
        and not is_borrowed
        and base.shape[-1:] == y.shape[-1:]
        and base.numel() == y.numel()
        and base.is_contiguous()
        and y.is_contiguous()
    ):
        y = base
    if not y.is_leaf:
        _hook(y, slot)


def watch_output(y: Tensor, args: Any, slot: Observer) -> None:
    base = y._base
    x = None if base is None else first_floating(args)
    # The base of a view of the input has other users, whose gradients are not the output's.
    _hook_whole_base(y, slot, x is not None and x is not y and (base is x or base is x._base))


def watch_input(module: Any, x: Tensor, slot: Observer) -> Tensor:
    """A trace has no nodes to inspect, so the layer's share needs a tensor of its own."""
    is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
    if isinstance(module, nn.Identity) or (is_dropout and (module.p == 0 or not module.training)):
        _hook_whole_base(x, slot)
        return x
    if getattr(module, "inplace", False):
        # The layer must still write to `x` itself. The compiler removes both copies.
        own = x.clone()
        _hook(own, slot)
        x.copy_(own)
        return x
    alias = x.view_as(x)
    _hook(alias, slot)
    return alias
