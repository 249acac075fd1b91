"""The six classic statistics of 32M elements, against PyTorch's ways to get them."""

import statistics
from collections.abc import Callable

import torch

import dlinspect  # noqa: F401  (registers the ops)
from timing import SIX, machine, median_ratio, require_right, six_calls, time_in_turns, verdict

ELEMENTS = 1 << 25
EAGER_TARGETS = {torch.float32: 10, torch.bfloat16: 30}


def measure(dtype: torch.dtype, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.compiler.reset()
    x = torch.randn(ELEMENTS).to(dtype)
    require_right(torch.ops.dlinspect.stats(x, SIX).tolist(), x)
    compiled = torch.compile(six_calls, fullgraph=True)
    compiled(x)

    larger_than_cache = torch.ones(1 << 26)
    work: dict[str, Callable[[], object]] = {
        "ours": lambda: torch.ops.dlinspect.stats(x, SIX),
        "sum": x.sum,
        "eager": lambda: six_calls(x),
        "compiled": lambda: compiled(x),
    }
    seconds = time_in_turns(work, rounds=15, before=larger_than_cache.sum)
    ours = statistics.median(seconds["ours"])
    of_sum = median_ratio(seconds["ours"], seconds["sum"])
    eager, fused = (median_ratio(seconds[peer], seconds["ours"]) for peer in ("eager", "compiled"))
    target = EAGER_TARGETS[dtype]
    print(f"{dtype}, {threads} thread(s): {ours * 1e3:.2f} ms, {x.nbytes / ours / 1e9:.0f} GB/s")
    print(f"  {of_sum:6.2f}x the time of x.sum()       at most 1.5: {verdict(of_sum <= 1.5)}")
    print(
        f"  {eager:6.1f}x faster than six calls      at least {target}: {verdict(eager >= target)}"
    )
    print(f"  {fused:6.1f}x faster than those compiled at least 10: {verdict(fused >= 10)}")


if __name__ == "__main__":
    print(f"Six statistics of {ELEMENTS:,} elements, cache flushed ({machine()})")
    for dtype in EAGER_TARGETS:
        for threads in (1, 2):
            measure(dtype, threads)
