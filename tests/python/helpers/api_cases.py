"""Jobs of dlinspect.api for two ranks. They join the cases of rank_cases.py."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dlinspect.api as debug_api
from dlinspect.plugins.utils import gather_along_first_dim, gather_tensor_on_last_rank
from rank_cases import case
from support import config, metric_rows, section


@contextmanager
def session(settings, log_dir):
    debug_api.initialize(settings, log_dir=log_dir)
    try:
        yield
    finally:
        debug_api.end_debug()


@case(2)
def api_direct(log_dir):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    own = torch.full((2,), rank + 1.0)

    def norm(x, name="activation", layer="fc", **options):
        return debug_api.log_tensor_stats(layer, tensor=x, tensor_name=name, **options)[
            "l1_norm"
        ].item()

    with session(config(["activation", "weight"], "l1_norm"), log_dir):
        with pytest.raises(RuntimeError, match=r'rank 0 passed .*"fc0".*rank 1 .*"fc1"'):
            norm(own, layer=f"fc{rank}")
        return {
            "uneven": norm(torch.ones(3 * rank)),
            "local": norm(own, skip_reduction=True),
            "replicas": norm(torch.ones(4), "weight"),
            "shards": norm(own, "weight"),
            "Shard": norm(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]), "weight"),
            "Replicate": norm(DTensor.from_local(torch.ones(2), mesh, [Replicate()])),
            "Partial": norm(DTensor.from_local(own * (-1) ** rank, mesh, [Partial()])),
            "gathered": gather_along_first_dim(own > 1, None)[0].tolist(),
            "on_last": gather_tensor_on_last_rank(own)[0] is not None,
        }


@case(2)
def api_pooled(log_dir):
    rank, sizes = dist.get_rank(), []
    stats = {"tensors": ["activation", "weight"], "stats": "l1_norm", "freq": 2}
    with session({"s": section(LogTensorStats=stats)}, log_dir):
        for step in range(5):
            # Each rank has a layer of its own, and at the last step rank 1 has nothing at all.
            for layer in [f"stage{rank}", "shared"] if (rank, step) != (1, 4) else []:
                call = {"tensor": torch.ones(rank + 1), "iteration": step, "tp_group": None}
                debug_api.transformer_engine.inspect_tensor(layer, tensor_name="activation", **call)
            if step == 0:
                for layer, group in [("replica", None), ("shard", dist.group.WORLD)]:
                    call = {"tensor": torch.ones(4), "iteration": step, "tp_group": group}
                    debug_api.transformer_engine.inspect_tensor(layer, tensor_name="weight", **call)
            with torch.profiler.profile() as profile:
                debug_api.step()
            sizes.append(sum(event.name.startswith("gloo") for event in profile.events()))
    return sorted(metric_rows(log_dir, rank)), sizes
