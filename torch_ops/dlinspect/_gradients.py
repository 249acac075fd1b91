"""Python's autograd hooks on a layer that runs eagerly. They add nothing to the graph.

`native.EagerLayer` sets hooks of its own where it can. These serve leaves, views, observers that
are Python themselves, and compiled autograd, which must trace its hooks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakTensorKeyDictionary

from dlinspect._native import native
from dlinspect._observer import Observer


def after_this_backward(callback: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Where a view lies in its base: whether it is all of it, the base's strides, and its own shape,
# strides and offset. It is plain data, since compiled autograd cannot trace a native object.
_Region = tuple[bool, list[int], list[int], list[int], int]


def _cut(gradient: Tensor | None, region: _Region | None, slot: Observer) -> Tensor | None:
    if gradient is not None and gradient.requires_grad:
        gradient = gradient.detach()
    if gradient is None or region is None:
        return gradient
    is_whole, base_strides, shape, strides, offset = region
    try:
        if is_whole:
            return gradient.reshape(shape)
        laid_out = gradient.new_empty_strided(gradient.shape, base_strides).copy_(gradient)
        return laid_out.as_strided(shape, strides, offset)
    except RuntimeError as error:  # as for batched gradients
        slot.refuse(str(error).partition("\n")[0])
        return None


class _Shares:
    """Adds up what several of a layer's nodes send to its input, and observes the sum."""

    def __init__(self, slot: Observer, expected: int) -> None:
        self.slot = slot
        self.expected = expected
        self.arrived = 0
        self.total: Tensor | None = None

    def add(self, share: Tensor | None) -> None:
        if share is not None:
            self.total = share if self.total is None else self.total + share
        self.arrived += 1
        if self.arrived == self.expected:
            self.finish()
        elif self.arrived == 1:
            # A node that only feeds an unused output never runs.
            after_this_backward(self.finish)

    def finish(self) -> None:
        total, self.total, self.arrived = self.total, None, 0
        if total is not None:
            self.slot.observe(total, False)

    def collect_from(self, node: Node, index: int, region: _Region | None) -> None:
        def hook(sent: tuple[Tensor | None, ...], received: Any) -> None:
            self.add(_cut(sent[index], region, self.slot))

        node.register_hook(hook)


class EagerGradients:
    def __init__(self) -> None:
        self.layers: list[native.EagerLayer] = []  # those that watch a dgrad
        self.hooks_natively = not torch._dynamo.config.compiled_autograd
        # A leaf outlives the step, so its hooks would pile up.
        self._on_leaves: Any = WeakTensorKeyDictionary()

    def watch(self, y: Tensor, slot: Observer) -> None:
        if y.grad_fn is not None:
            y.register_hook(slot.on_gradient)
            return
        handles: dict[Observer, RemovableHandle] = self._on_leaves.setdefault(y, {})
        if slot not in handles:
            handles[slot] = y.register_hook(slot.on_gradient)

    def watch_view(
        self, y: Tensor, base: Tensor, region: _Region, slot: Observer, is_borrowed: bool
    ) -> None:
        """See Note [Views written in place]. If `is_borrowed`, the base has other users too."""
        if y.grad_fn is None:
            self.watch(y, slot)
            return
        watch = native.VersionWatch(y)
        observed = False

        def at_view(gradient: Tensor | None) -> None:
            nonlocal observed
            observed = gradient is not None and (is_borrowed or not watch.written())
            if gradient is not None and observed:
                slot.observe(gradient, False)

        def at_base(gradient: Tensor | None) -> None:
            part = _cut(gradient, region, slot) if not observed and watch.written() else None
            if part is not None:
                slot.observe(part, False)

        y.register_hook(at_view)
        base.register_hook(at_base)

    def watch_shares(self, senders: list[tuple[Node, int, _Region | None]], slot: Observer) -> None:
        shares = _Shares(slot, len(senders))
        for sender in senders:
            shares.collect_from(*sender)

    def end_step(self) -> None:
        for layer in self.layers:
            layer.end_step()
        self.hooks_natively = not torch._dynamo.config.compiled_autograd
        for handles in self._on_leaves.values():
            for handle in handles.values():
                handle.remove()
        self._on_leaves.clear()

    def remove(self) -> None:
        self.end_step()
        self.layers.clear()  # the garbage collector cannot see their references to this
