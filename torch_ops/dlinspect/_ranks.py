"""This process's place among the ranks, and which copy of each parameter it holds."""

import os
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from dlinspect import _placement
from dlinspect._native import native
from dlinspect._world import (
    collective_device,
    has_process_group,
    launched_rank,
    megatron_tensor_group,
)


def _dtensor_place(module: nn.Module, under_fsdp: bool = False) -> tuple[int, int] | None:
    """The size of DTensor's tensor-parallel group and the rank in it, if the module uses one."""
    under_fsdp = under_fsdp or isinstance(module, FSDPModule)
    # FSDP2's parameters are DTensors too, and it puts its own mesh dimensions first.
    if not under_fsdp or getattr(module, "_distribute_module_applied", False):
        parameter: Any
        for parameter in module.parameters(recurse=False):
            if _placement.is_dtensor(parameter) and parameter.device_mesh.get_coordinate():
                return parameter.device_mesh.shape[-1], parameter.device_mesh.get_coordinate()[-1]
    places = (_dtensor_place(child, under_fsdp) for child in module.children())
    return next((place for place in places if place is not None), None)


class Ranks:
    def __init__(self, group: Any, merge: bool) -> None:
        distributed = has_process_group()
        if group is not None and not (distributed and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group is {group!r}; pass a torch.distributed process group that holds this rank, "
                "or None for all ranks"
            )
        self.rank: int | None = None
        self.group: Any = None
        self.warnings: list[str] = []
        if distributed and merge:
            chosen = group if group is not None else dist.group.WORLD
            # A group of one is merged only on request: there is nothing to gain.
            if group is not None or dist.get_world_size() > 1:
                self.rank, self.group = dist.get_rank(), chosen
        elif distributed:
            self.rank = dist.get_rank()
        elif os.environ.get("WORLD_SIZE", "1") not in ("", "1") and launched_rank() is not None:
            self.rank = launched_rank()
            if merge:
                self.warnings.append(
                    f"this is rank {self.rank} of {os.environ['WORLD_SIZE']}, but there is no "
                    "process group, so it logs on its own; attach after init_process_group"
                )
        self._copy_of_marked = 0
        self._copies: dict[Any, int] = {}

    def describe(
        self, options: native.CaptureOptions, roots: Iterable[nn.Module], tensor_group: Any
    ) -> None:
        options.rank = self.rank
        if self.group is None:
            if self.rank is not None:
                options.log_dir = options.log_dir / f"rank{self.rank}"
            return
        place = self._find_tensor_parallel_place(list(roots), tensor_group)
        device = collective_device(self.group)
        options.group = native.GroupOptions(self.group.group_name, device, *place)
        options.group_rank = self.group.rank()
        options.group_size = self.group.size()

    def is_first(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def _find_tensor_parallel_place(self, roots: list[nn.Module], group: Any) -> tuple[int, int]:
        group = group if group is not None else megatron_tensor_group()
        if group is not None:
            if not isinstance(group, dist.ProcessGroup):
                raise TypeError(f"tensor_parallel_group is {group!r}; pass a process group")
            self._copy_of_marked = min(dist.get_process_group_ranks(group))
            return group.size(), group.rank()
        for root in roots:
            if isinstance(root, nn.parallel.DistributedDataParallel):
                self._copy_of_marked = root.process_group.rank()
        places = (_dtensor_place(root) for root in roots)
        return next((place for place in places if place is not None), (1, 0))

    def copy_of(self, parameter: Tensor, x: Any) -> int:
        """A number shared by the ranks whose parts make up `x`, a weight or its gradient, once."""
        if _placement.is_dtensor(x):
            layout = (x.device_mesh, x.placements)
            if layout not in self._copies:
                self._copies[layout] = _placement.first_rank_of_copy(x)
            return self._copies[layout]
        if getattr(parameter, "tensor_model_parallel", False):
            return self._copy_of_marked
        return self.rank or 0

    def withdraw(self, error: Exception) -> None:
        """Lets the other ranks fail too, where they would wait for this one."""
        if self.group is not None:
            native.withdraw(self.group.group_name, str(error))
