"""The forms in which users pass a config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlinspect._native import native

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


def load_config(config: ConfigSource) -> native.Config:
    if config is None:
        return native.Config.default()
    if isinstance(config, Mapping):
        return native.Config.from_mapping(config)
    if isinstance(config, str | os.PathLike):
        return native.Config.load(Path(config).expanduser())
    raise TypeError(
        f"config is a {type(config).__name__}; pass a YAML file's path, a dict, or None for the "
        "default"
    )
