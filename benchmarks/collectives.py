"""Counts the collectives of one step and their bytes, as layers, tensors and ranks grow.

The counts come from PyTorch's profiler, on real gloo processes. nvdlfw-inspect runs beside it.
"""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import dlinspect
from timing import SIX, require_right, verdict

SHAPES = [(4, 64), (4, 512), (64, 64)]  # layers, width
TOKENS = 256
BYTES = {"float": 4, "double": 8, "long int": 8}


def config(frequency: int) -> dict[str, Any]:
    feature = {"enabled": True, "tensors": ["activation"], "stats": SIX, "freq": frequency}
    layers = {"layer_name_regex_pattern": r".*\.\d"}
    return {"all": {"enabled": True, "layers": layers, "LogTensorStats": feature}}


def traffic(work: Callable[[], object]) -> tuple[int, int]:
    """The number of collectives, and the bytes that this rank puts into them."""
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    events = [event for event in profile.events() or () if event.name.startswith("gloo:")]
    sizes = (math.prod(e.input_shapes[0]) * BYTES[e.input_dtypes[0]] for e in events)
    return len(events), sum(sizes)


def measure(layers: int, width: int, folder: str) -> str:
    import nvdlfw_inspect.api as peer

    model = nn.Sequential(*(nn.Identity() for _ in range(layers)))
    torch.manual_seed(0)
    everything = torch.randn(dist.get_world_size(), TOKENS, width)
    x = everything[dist.get_rank()]

    def step() -> None:
        model(x)
        inspector.step()

    def timed_merge() -> float:
        dist.barrier()
        model(x)
        start = time.perf_counter()
        inspector.step()
        seconds = time.perf_counter() - start
        step()
        return seconds

    with dlinspect.attach(model, config(2), folder) as inspector:
        due, not_due = traffic(step), traffic(step)
        milliseconds = 1e3 * statistics.median(timed_merge() for _ in range(20))
    if dist.get_rank() == 0:
        require_right([row["value"] for row in dlinspect.read(folder)[:6]], everything)

    def peer_step() -> None:
        for layer in range(layers):
            peer.log_tensor_stats(f"model.{layer}", tensor=x, tensor_name="activation")

    peer.initialize(config(1), log_dir=folder)
    theirs = traffic(peer_step)
    peer.end_debug()
    return (
        f"{dist.get_world_size():>5} {layers:>6} {x.numel():>9,} | {due[0]:>3} {due[1]:>8,} "
        f"{milliseconds:>6.1f} | {not_due[0]:>7} | {theirs[0]:>4} {theirs[1]:>11,} "
        f"({theirs[1] / due[1]:,.0f}x) | {verdict(due[0] <= 3 and not_due[0] == 0)}"
    )


def run_rank(rank: int, ranks: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    for layers, width in SHAPES:
        line = measure(layers, width, folder)
        if rank == 0:
            print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NVDLFW_INSPECT_LOG_LEVEL"] = "ERROR"
    os.environ["KINETO_LOG_LEVEL"] = "6"
    print("Collectives per step, and bytes per rank (target: at most 3 if due, else none)")
    print("ranks layers  elements | due    bytes     ms | not due | nvdlfw-inspect, bytes")
    for ranks in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (ranks, folder), ranks)
