"""`attach`: checks its arguments, agrees with the other ranks, and only then touches the model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from dlinspect import _arguments
from dlinspect._alarm import OnNonFinite, alarm_handler
from dlinspect._config import ConfigSource, load_config, load_plugins, load_recipe
from dlinspect._errors import warn
from dlinspect._inspector import Inspector
from dlinspect._linear import layer_kinds
from dlinspect._model import ModelSource, roots_of
from dlinspect._native import native
from dlinspect._ranks import Ranks
from dlinspect._sinks import sink_for
from dlinspect._step_hooks import unwrap_optimizer
from dlinspect._watch import Watch, require_hookable


def _on_delay(notice: str) -> None:
    """Called while other ranks are awaited. Running Python code also lets Ctrl-C through."""
    warn([notice] if notice else [])


def attach(
    model: ModelSource,
    config: ConfigSource = None,
    log_dir: str | os.PathLike[str] = "dlinspect_runs",
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    group: Any = None,
    recipe: Any = None,
    loggers: Iterable[Any] = (),
    start_step: int = 0,
    *,
    merge: bool = True,
    per_rank: bool = False,
    tensor_parallel_group: Any = None,
    feature_dirs: Any = None,
    on_nonfinite: OnNonFinite = "warn",
    sync: bool = False,
) -> Inspector:
    """Starts logging per-layer statistics of a model.

    What the model computes stays the same, unless a recipe or a feature of the config changes it.

    Args:
        model: A module, a list of modules, or `{root name: module}`.
        config: A YAML file's path, a dict, or None to watch every leaf layer.
        log_dir: Where run folders go.
        optimizer: Ends each step for you. Without it, call `inspector.step()`.
        scaler: The GradScaler in use, so that gradients are logged unscaled.
        group: The ranks to merge over; all of them by default. Each must call `attach`.
        recipe: Runs the linear layers in FP8 or FP4: "fp8_current_scaling", "fp8_delayed_scaling",
            "fp8_block_scaling", "mxfp8" or "nvfp4", or a dict of "name" and options.
        loggers: TensorBoard writers, wandb runs, Lightning loggers, or objects with
            `log_scalar(name, value, iteration)`.
        start_step: 0 starts a new run. A later step continues the newest run from there.
        merge: False makes this rank log on its own, under `log_dir/rank<r>`, and never communicate.
        per_rank: Records each rank's own values beside the merged ones.
        tensor_parallel_group: For tensor parallelism that is neither DTensor's nor Megatron Core's.
        feature_dirs: A folder of plug-in features, or a list of folders.
        on_nonfinite: What the first NaN or infinity does: "warn", "ignore", "raise" a
            NonFiniteError, or call a function with one. The last two happen on all ranks together,
            at the next step that is written, or else in `close`.
        sync: Checks before every update instead, at the price of one sync and one collective.
    """
    ranks = Ranks(group, merge)
    try:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler is a {type(scaler).__name__}; pass a torch.amp.GradScaler")
        optimizer = None if optimizer is None else unwrap_optimizer(optimizer)
        is_several = isinstance(loggers, Iterable) and not isinstance(loggers, str)
        sinks = [sink_for(logger) for logger in (loggers if is_several else [loggers])]
        named_roots = roots_of(model)
        roots = [root for _, root in named_roots]
        plugins = load_plugins(feature_dirs)
        parsed = load_config(config, plugins)
        named = native.Model(named_roots)
        selection = native.Selection(parsed, named, load_recipe(recipe), layer_kinds(named.modules))
        require_hookable(named, selection)

        options = native.CaptureOptions()
        options.log_dir = Path(log_dir).expanduser()
        options.start_step = _arguments.start_step(start_step)
        options.has_loggers = bool(sinks)
        options.per_rank = bool(per_rank)
        options.on_delay = _on_delay
        on_alarm = alarm_handler(on_nonfinite)
        options.has_alarm = on_alarm is not None
        options.warns_of_origins = on_nonfinite != "ignore"
        options.sync = bool(sync)
        ranks.describe(options, roots, tensor_parallel_group)
    except Exception as error:
        ranks.withdraw(error)
        raise

    capture = native.Capture(parsed, selection, named, options)
    watch = Watch(capture, selection, ranks, roots, plugins)
    inspector = Inspector(capture, watch, sinks, on_alarm)
    try:
        watch.install(named, selection, optimizer is not None or scaler is not None)
        inspector._follow(optimizer, scaler)
        warn([*ranks.warnings, *watch.take_warnings(), *capture.take_warnings()])
    except BaseException:
        inspector.close()
        raise
    return inspector
