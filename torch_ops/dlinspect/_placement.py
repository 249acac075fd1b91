"""What a DTensor's placements mean for its statistics. Dynamo traces these functions."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def is_dtensor(x: Tensor) -> bool:
    return isinstance(x, DTensor)


def is_partial(x: Any) -> bool:
    return any(placement.is_partial() for placement in x.placements)


def is_later_replica(x: Any) -> bool:
    """Whether a rank earlier in the mesh holds the same elements as this one."""
    coordinate = x.device_mesh.get_coordinate()
    if coordinate is None:
        return True
    places = zip(x.placements, coordinate, strict=True)
    return any(placement.is_replicate() and index != 0 for placement, index in places)


def local_part(x: Any) -> Tensor:
    local: Tensor = x.detach().to_local()
    return local


def first_rank_of_copy(x: Any) -> int:
    """The lowest of the ranks whose shards, with this rank's, make up `x` once."""
    coordinate = x.device_mesh.get_coordinate() or [0] * len(x.placements)
    places = zip(x.placements, coordinate, strict=True)
    copy = tuple(index if placement.is_replicate() else slice(None) for placement, index in places)
    return int(x.device_mesh.mesh[copy].min())
