"""Tokens per second and MFU of a live run."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from time import perf_counter
from typing import Any

import torch

from dlinspect._arguments import whole_number
from dlinspect._errors import ConfigError, warn
from dlinspect._native import native
from dlinspect._world import world_size

ShapeSource = str | os.PathLike[str] | Mapping[str, Any] | torch.nn.Module | None


class ThroughputMeter:
    """Measures step time, tokens per second and MFU, over the last `window` steps.

    It reads the host's clock only: it never waits for a device, nor talks to another rank.

    Args:
        model: A name such as "llama3-8b", the path of a config.json, a Hugging Face config, or a
            module that has one. Without it and `flops_per_token` there is no MFU.
        flops_per_token: Forward and backward, for a model of any other kind.
        accelerator: A name from the hardware table; that of the current CUDA device by default.
        peak_tflops: One accelerator's peak, in place of a name.
        precision: Whose peak counts: "bf16", "fp16", "fp8" or "fp4".
        attention: How attention's FLOPs are counted: "full" or "causal".
        num_accelerators: The world size by default.
        replicas: How many ranks take a batch of their own; all by default. With tensor or
            pipeline parallelism, pass the data-parallel size.
        window: How many steps are averaged.
    """

    def __init__(
        self,
        model: ShapeSource = None,
        *,
        flops_per_token: float | None = None,
        accelerator: str | None = None,
        peak_tflops: float | None = None,
        precision: str = "bf16",
        attention: str = "full",
        num_accelerators: int | None = None,
        replicas: int | None = None,
        window: int = 20,
    ) -> None:
        _require_positive(flops_per_token=flops_per_token, peak_tflops=peak_tflops)
        window = whole_number("window", window, lowest=1)
        if num_accelerators is None:
            num_accelerators = world_size()
        num_accelerators = whole_number("num_accelerators", num_accelerators, lowest=1)
        if replicas is not None and whole_number("replicas", replicas, lowest=1) > num_accelerators:
            raise ValueError(
                f"replicas={replicas} is above num_accelerators={num_accelerators}; pass the "
                "data-parallel size and the accelerators of the whole job"
            )
        shape = None if flops_per_token else _read_shape(model)
        peak_flops = None
        if shape is not None or flops_per_token:
            peak_flops = _find_peak(peak_tflops, accelerator, precision)
        elif peak_tflops or accelerator:
            raise ValueError("MFU needs the model's FLOPs; pass model or flops_per_token")
        self._meter = native.throughput.Meter(
            shape,
            attention,
            flops_per_token,
            peak_flops,
            num_accelerators,
            replicas or num_accelerators,
            window,
        )
        self._window = window
        self._steps_above_peak = 0

    def add(self, batch: Any) -> None:
        """Counts one of this rank's micro-batches towards the current step.

        `batch` is token ids (a tensor or an array of shape [..., tokens], or lists), a dict with
        `input_ids`, a list or tuple that begins with either, or the tuple (sequences,
        tokens in each).
        """
        for sequences, length in _batch_sizes(batch):
            self._meter.add_batch(sequences, length)

    def step(self, batch: Any = None) -> dict[str, float]:
        """Ends an optimizer step, of which `batch` is the only or the last micro-batch.

        Returns `step_time_s`, `tokens_per_s` of the whole job and, where they are known,
        `tflops_per_accelerator` and `mfu`. The first step is warm-up, and returns an empty dict.
        """
        if batch is not None:
            self.add(batch)
        reading = self._meter.end_step(perf_counter())
        if reading is None:
            return {}
        metrics = {"step_time_s": reading.step_s, "tokens_per_s": reading.tokens_per_s}
        if reading.flops_per_accelerator_s is not None:
            metrics["tflops_per_accelerator"] = reading.flops_per_accelerator_s / 1e12
        if reading.mfu is not None:
            metrics["mfu"] = reading.mfu
            # For a few steps the host may just be running ahead of the device.
            self._steps_above_peak += reading.mfu > 1
            if reading.mfu > 1 and self._steps_above_peak == self._window:
                warn([native.throughput.above_peak_warning(reading.mfu)])
        return metrics

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out what is not training, such as an evaluation or a checkpoint."""
        start = perf_counter()
        try:
            yield
        finally:
            self._meter.skip(perf_counter() - start)


def _require_positive(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a number above 0, found {value!r}")


def _read_shape(model: Any) -> native.throughput.Transformer | None:
    if model is None:
        return None
    if isinstance(model, torch.nn.Module):
        return _shape_of_module(model)
    if isinstance(model, str | os.PathLike):
        shape, warnings = native.throughput.find_model(os.path.expanduser(model))
    elif isinstance(model, Mapping) or hasattr(model, "to_dict"):
        settings = dict(model) if isinstance(model, Mapping) else model.to_dict()
        text = json.dumps(settings, default=str, ensure_ascii=False)
        shape, warnings = native.throughput.read_config(text)
    else:
        raise TypeError(f"model is a {type(model).__name__}; pass a name, path, config or module")
    warn(warnings)
    return shape


def _shape_of_module(module: torch.nn.Module) -> native.throughput.Transformer | None:
    """A module that cannot be counted still has a token rate, so this only warns."""
    for part in module.modules():
        config = getattr(part, "config", None)
        if not hasattr(config, "model_type") or not hasattr(config, "to_dict"):
            continue
        sizes = [(weight.numel(), weight.requires_grad) for weight in part.parameters()]
        if sum(size if trains else -size for size, trains in sizes) < 0:
            warn(["most weights are frozen, but MFU counts their gradients; pass flops_per_token"])
        try:
            return _read_shape(config)
        except ConfigError as error:
            warn([f"there will be no MFU: {error}"])
            return None
    warn(
        ["there will be no MFU, since the module has no Hugging Face config; pass flops_per_token"]
    )
    return None


def _find_peak(peak_tflops: float | None, accelerator: str | None, precision: str) -> float | None:
    if peak_tflops is not None:
        if peak_tflops > 1e6:
            raise ValueError(f"peak_tflops is in TFLOP/s; did you mean {peak_tflops / 1e12:g}?")
        return peak_tflops * 1e12
    if accelerator is None and not torch.cuda.is_available():
        warn(["there will be no MFU without a CUDA device; pass accelerator or peak_tflops"])
        return None
    return native.throughput.peak_flops(accelerator or torch.cuda.get_device_name(), precision)


def _batch_sizes(batch: Any) -> list[tuple[int, int]]:
    """(sequences, tokens in each) of each part of a batch, whose sequences may differ in length."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        return _sizes_of_ids(batch["input_ids"])
    if not isinstance(batch, list | tuple) or not batch:
        return _sizes_of_ids(batch)
    if len(batch) == 2 and _are_integers(batch):
        if isinstance(batch, list) or min(batch) < 0:
            raise TypeError(
                f"cannot count the tokens of {batch}; pass sizes as the tuple (sequences, tokens "
                "in each), or ids as a dict with input_ids"
            )
        return [(int(batch[0]), int(batch[1]))]
    if _are_integers(batch) or (isinstance(batch, list) and _are_integers(batch[0])):
        return _sizes_of_ids(batch)
    return _sizes_of_ids(batch[0]) if _are_integers(batch[0]) else _batch_sizes(batch[0])


def _are_integers(items: Any) -> bool:
    # The ends stand for all, since a step may have millions of tokens.
    return isinstance(items, list | tuple) and all(
        isinstance(item, Integral) for item in (*items[:1], *items[-1:])
    )


def _sizes_of_ids(ids: Any) -> list[tuple[int, int]]:
    is_tensor = isinstance(ids, torch.Tensor) and not ids.is_floating_point()
    is_array = getattr(getattr(ids, "dtype", None), "kind", None) in ("i", "u")
    if (is_tensor or is_array) and ids.ndim > 0:
        return [(math.prod(ids.shape[:-1]), ids.shape[-1])]
    if _are_integers(ids):
        return [(1, len(ids))]
    if isinstance(ids, list | tuple):
        return [size for part in ids for size in _sizes_of_ids(part)]
    raise TypeError(
        f"cannot count the tokens of a {type(ids).__name__}; expected integer token ids, a dict "
        "with input_ids, or (sequences, tokens in each), as ThroughputCallback's size_of may return"
    )
