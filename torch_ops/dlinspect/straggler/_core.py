"""The native half of straggler detection, and the group that it talks to."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dlinspect._compile import run_eagerly_unless_inlined
from dlinspect._native import native
from dlinspect._world import collective_device, has_process_group

__all__ = ["core", "default_group", "outside_graphs", "rank"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

core = native.straggler


def default_group() -> native.straggler.Group:
    """Looked up for each use, as it may come and go at any time."""
    if not has_process_group():
        return core.Group("", torch.device("cpu"))
    group: Any = dist.group.WORLD
    return core.Group(group.group_name, collective_device(group))


def rank() -> int:
    """In `default_group`."""
    return dist.get_rank() if has_process_group() else 0


def outside_graphs(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, without a wrapper that would cost as much as the timer."""
    run_eagerly_unless_inlined(function)
    vars(function)["_torchdynamo_disable"] = True
    return function
