"""What the benchmarks share: the result check, fair timing and the verdict."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

SIX = ["min", "max", "mean", "std", "l1_norm", "l2_norm"]


def six_calls(x: Tensor) -> list[Tensor]:
    """The six classic statistics the way nvdlfw-inspect takes them: a PyTorch call each."""
    return [x.min(), x.max(), x.mean(), x.std(), torch.norm(x, p=1), torch.norm(x, p=2)]


def require_right(values: Sequence[float], x: Tensor, tolerance: float = 1e-6) -> None:
    exact = [value.item() for value in six_calls(x.detach().double())]
    for name, got, want in zip(SIX, values, exact, strict=True):
        scale = exact[4] / x.numel() if name == "mean" else abs(want)
        if not abs(got - want) <= tolerance * scale:
            raise SystemExit(f"WRONG RESULT: {name} is {got}, and float64 gives {want}")


def time_in_turns(
    work: Mapping[str, Callable[[], object]], rounds: int, before: Callable[[], object]
) -> dict[str, list[float]]:
    """Seconds per call. Taking turns in shuffled order spreads the machine's drift evenly."""
    shuffler = random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name in shuffler.sample(list(work), len(work)):
            before()
            start = time.perf_counter()
            work[name]()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def median_ratio(seconds: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(seconds, baseline, strict=True))


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, PyTorch {torch.__version__}"
