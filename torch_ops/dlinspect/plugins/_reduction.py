"""The collectives of the API. They move summaries, and match them by name."""

import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dlinspect import _placement
from dlinspect._native import native
from dlinspect._tensors import stored_values
from dlinspect._world import collective_device, has_process_group, megatron_tensor_group
from dlinspect.plugins._gauges import GaugeKey

_Key = TypeVar("_Key")


def chosen_group(*candidates: Any) -> Any:
    """The first that is given, else the world. None if there is nobody to merge with."""
    if not has_process_group():
        return None
    group = next((group for group in candidates if group is not None), dist.group.WORLD)
    return group if dist.get_world_size(group) > 1 else None


def _is_held_by_earlier_member(x: Tensor, group: Any) -> bool:
    members = dist.get_process_group_ranks(group)
    return _placement.is_later_replica(x) and _placement.first_rank_of_mesh(x) in members


def own_part(x: Any, tensor_name: str, group: Any, reading: native.Reading) -> Tensor:
    """What this rank is to observe of `x`. Notes in `reading` how replicas come to count once."""
    is_of_parameter = tensor_name in ("weight", "wgrad")
    if _placement.is_dtensor(x):
        if _placement.is_partial(x) and group is not None:
            x = _placement.without_partials(x)
        if group is not None and is_of_parameter:
            reading.copy = _placement.first_rank_of_copy(x)
        elif group is not None and _is_held_by_earlier_member(x, group):
            return _placement.local_part(x).new_empty(0)
        return stored_values(_placement.local_part(x))
    if group is not None and is_of_parameter:
        shards = megatron_tensor_group() if getattr(x, "tensor_model_parallel", False) else None
        if shards is not None:
            reading.copy = min(dist.get_process_group_ranks(shards))
        else:
            reading.may_be_copies = True
    return stored_values(x)


def _largest(values: list[int], group: Any, beside: Tensor) -> list[int]:
    tensor = torch.tensor(values, device=collective_device(group, beside))
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def require_same_call(key: GaugeKey, step: int, group: Any, beside: Tensor) -> None:
    digest = zlib.crc32(repr((key, step)).encode())
    if _largest([digest, -digest], group, beside) == [digest, -digest]:
        return
    calls: list[Any] = [None] * dist.get_world_size(group)
    own = f'the {key.tensor} of "{key.layer}" at iteration {step}, with {key.settings}'
    dist.all_gather_object(calls, own, group)
    other = next(index for index, call in enumerate(calls) if call != calls[0])
    ranks = dist.get_process_group_ranks(group)
    raise RuntimeError(
        f"log_tensor_stats merges over ranks, but rank {ranks[0]} passed {calls[0]}, and rank "
        f"{ranks[other]} {calls[other]}; pass skip_reduction=True, or a reduction_group of the "
        "ranks that hold the same layers"
    )


def unite(agreed: dict[_Key, None], own: Iterable[_Key], group: Any) -> None:
    """Adds every rank's keys to `agreed`, in the same order on each."""
    news = [key for key in own if key not in agreed]
    if _largest([len(news)], group, torch.empty(0)) == [0]:
        return
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, news, group)
    agreed.update({key: None for keys in gathered for key in keys})


def merge(readings: list[native.Reading], group: Any) -> None:
    """Replaces each reading's words with the group's, on the host."""
    if not readings:
        return
    options = native.GroupOptions(
        group.group_name, collective_device(group, readings[0].words), 1, 0
    )
    merged = native.merge_readings(readings, options, group.rank(), group.size())
    for reading, words in zip(readings, merged, strict=True):
        reading.words = words
