"""From a tensor that a program hands over to the loggers and the run record."""

import logging
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dlinspect._dumps import DumpFolder
from dlinspect._native import native
from dlinspect._stack import callers
from dlinspect._world import global_rank, world_size
from dlinspect.plugins import _reduction
from dlinspect.plugins._alarm import NonFiniteAlarm
from dlinspect.plugins._gauges import Gauge, GaugeKey, parse_everywhere
from dlinspect.plugins._router import Narrowed
from dlinspect.plugins._state import is_built_in
from dlinspect.plugins.config_manager import ConfigManager, Settings
from dlinspect.plugins.logging import FileLogger, MetricLogger
from dlinspect.plugins.registry import Registry
from dlinspect.plugins.utils import SingleMessageLogger

_POOLING_FEATURES = ("LogTensorStats", "LogFp8TensorStats", "LogNvfp4TensorStats")
_MOST_UNRECORDED = 1024  # for a program that never calls step()
_FORWARD_RUNNERS = ("torch.nn.modules.module", "torch.utils.checkpoint")

Pool = dict[tuple[GaugeKey, int], native.Reading]


def warn_once(message: str) -> None:
    SingleMessageLogger.log_message_once(message, level=logging.WARNING)


def _is_recomputation() -> bool:
    """A checkpoint runs a forward again inside the backward, with gradients on."""
    if torch._C._current_graph_task_id() == -1 or not torch.is_grad_enabled():
        return False
    # So does create_graph=True, but its hooks are not called from within a module.
    inside = takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", callers())
    return any(frame.f_globals.get("__name__") in _FORWARD_RUNNERS for frame in inside)


class Readings:
    def __init__(self, log_dir: Path) -> None:
        self.start_step = 0
        self.keeps_record = True
        self._alarm = NonFiniteAlarm()
        self._log_dir = log_dir
        self._gauges: dict[GaugeKey, Gauge] = {}
        self._pools: dict[Any, Pool] = {}  # by process group; None for this rank alone
        self._record: native.Record | None = None
        self._unrecorded: list[tuple[native.Reading, int | None]] = []
        self._agreed: dict[Any, dict[GaugeKey, None]] = {}

    def gauge(
        self,
        feature: str,
        settings: Settings,
        layer: str,
        tensor: str,
        gemm: str = "",
        recipe: str = "",
    ) -> Gauge:
        settings = settings if isinstance(settings, Narrowed) else Narrowed(settings)
        gauge: Gauge | None = settings.parsed.get((layer, tensor, recipe))
        if gauge is None:
            encoded = GaugeKey.encode([settings, *settings.from_other_sections])
            gauge = self._gauge_of(GaugeKey(feature, layer, tensor, gemm, recipe, encoded))
            settings.parsed[layer, tensor, recipe] = gauge
        return gauge

    def _gauge_of(self, key: GaugeKey) -> Gauge:
        if key not in self._gauges:
            self._gauges[key] = Gauge(key)
        return self._gauges[key]

    @cached_property
    def dump_folder(self) -> DumpFolder:
        return DumpFolder(self._log_dir, global_rank())

    def log_now(self, gauge: Gauge, x: Tensor, step: int, group: Any) -> dict[str, Tensor]:
        """Collective, unless `group` is None."""
        if x.is_meta or _is_recomputation():
            return {}
        reading = native.Reading(gauge.meter, gauge.meter.new_reading(step, x.device), step)
        part = _reduction.own_part(x, gauge.key.tensor, group, reading)
        gauge.meter.observe(part, reading.words, None)
        self._alarm.check(gauge, reading)
        if group is not None:
            _reduction.require_same_call(gauge.key, step, group, reading.words)
            _reduction.merge([reading], group)
        if part.numel() == 0 and (group is None or gauge.meter.is_empty(reading.words)):
            return {}
        return self._publish(gauge, reading, group, x.device)

    def pool(self, gauge: Gauge, x: Tensor, step: int, group: Any, quantizer: Any) -> None:
        """Holds the statistics until the step ends. A weight counts once in a step."""
        if x.is_meta or _is_recomputation():
            return
        pool = self._pools.setdefault(group, {})
        reading = pool.get((gauge.key, step))
        if reading is not None and gauge.key.tensor == "weight":
            return
        reading = reading or native.Reading(
            gauge.meter, gauge.meter.new_reading(step, x.device), step
        )
        part = _reduction.own_part(x, gauge.key.tensor, group, reading)
        scale = gauge.delayed_scale(part, quantizer)
        if gauge.meter.is_due(step):
            gauge.meter.observe(part, reading.words, scale)
            self._alarm.check(gauge, reading)
            reading.may_be_copies = False  # the caller has said which ranks hold shards
            pool[gauge.key, step] = reading

    def end_step(self, step: int, reduction_group: Any) -> None:
        pools, self._pools = self._pools, {}
        # Every rank joins its reduction group whenever the config is due, even with no layer to
        # report. It joins another group only if it was given one, as all its ranks then were.
        shared = _reduction.chosen_group(reduction_group)
        shares = shared is not None and self._pooling_config.next_due(step) == step
        if shares:
            pools = {shared: pools.pop(shared, {}), **pools}
        for group, pool in pools.items():
            if group is not None and (shares or (group is not shared and pool)):
                due = {key: pool.pop((key, at)) for key, at in list(pool) if at == step}
                self._publish_merged(due, step, group)
            if group is not None and pool:
                warn_once(
                    "statistics of another iteration than step()'s are not merged over ranks; "
                    "call initialize_training_step to set the counter"
                )
            self._publish_alone(pool)
        for gauge in self._gauges.values():
            if "shadow" in vars(gauge):
                gauge.shadow.end_step()
        self._write_record()

    def close(self) -> None:
        """Without a collective, as the other ranks or the process group may be gone."""
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            self._publish_alone(pool)
        self._write_record()
        if self._record is not None:
            self._record.close()
            self._write_record()

    @cached_property
    def _pooling_config(self) -> native.Config:
        features = Registry.data["transformer_engine"].features
        return parse_everywhere(
            (name, settings)
            for spec in ConfigManager.configs
            for name, settings in spec.extension_config.get("transformer_engine", {}).items()
            if name in _POOLING_FEATURES and is_built_in(features[name])
        )

    def _publish_merged(self, own: dict[GaugeKey, native.Reading], step: int, group: Any) -> None:
        agreed = self._agreed.setdefault(group, {})
        _reduction.unite(agreed, own, group)
        gauges = [gauge for gauge in map(self._gauge_of, agreed) if gauge.meter.is_due(step)]
        host = torch.device("cpu")
        readings = [
            own.get(gauge.key)
            or native.Reading(gauge.meter, gauge.meter.new_reading(step, host), step)
            for gauge in gauges
        ]
        _reduction.merge(readings, group)
        for gauge, reading in zip(gauges, readings, strict=True):
            if not gauge.meter.is_empty(reading.words):
                self._publish(gauge, reading, group, host)

    def _publish_alone(self, pool: Pool) -> None:
        for (key, _), reading in pool.items():
            reading.words = reading.words.cpu()
            if not self._gauges[key].meter.is_empty(reading.words):
                self._publish(self._gauges[key], reading, None, reading.words.device)

    def _publish(
        self, gauge: Gauge, reading: native.Reading, group: Any, device: torch.device
    ) -> dict[str, Tensor]:
        stats, values = gauge.meter.values(reading.words, reading.step)
        names = [gauge.prefix + stat for stat in stats]
        scalars = values.to(device, torch.float32).unbind()
        for logger in MetricLogger.enabled_loggers:
            if type(logger) is FileLogger:
                logger._log_values(names, values, reading.step)
            else:
                for name, scalar in zip(names, scalars, strict=True):
                    logger.log_scalar(name, scalar, reading.step)
        if self.keeps_record and (group is None or dist.get_rank(group) == 0):
            self._unrecorded.append((reading, self._rank if group is None else None))
            if len(self._unrecorded) >= _MOST_UNRECORDED:
                self._write_record()
        return dict(zip(stats, scalars, strict=True))

    @cached_property
    def _rank(self) -> int | None:
        return global_rank() if world_size() > 1 or global_rank() > 0 else None

    def _write_record(self) -> None:
        self._alarm.check_waiting()
        readings, self._unrecorded = self._unrecorded, []
        if readings and self._record is None:
            # Ranks cannot agree on a run without a collective, so each has a folder of its own.
            folder = self._log_dir / f"rank{self._rank}" if self._rank else self._log_dir
            ranks = world_size()
            try:
                self._record = native.Record(folder, self.start_step, self._rank, ranks)
            except ValueError as error:
                warn_once(f"there is no run record: {error}")
        if self._record is not None:
            if readings:
                self._record.add(readings)
            for warning in self._record.take_warnings():
                warn_once(warning)
