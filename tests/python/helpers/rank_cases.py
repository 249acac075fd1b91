"""Small jobs for several ranks. Each returns what its test needs beside the record."""

import math
import os
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import dlinspect
from support import config, mlp, train

CASES = {}


def case(ranks):
    def register(job):
        CASES[job.__name__] = (ranks, job)
        return job

    return register


class Holder(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)


def one_step(model, settings, log_dir, work=lambda: None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with dlinspect.attach(model, settings, log_dir, **options) as inspector:
            work()
            inspector.step()
    return [str(w.message) for w in caught if w.category is dlinspect.InspectWarning]


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@case(2)
def replicas(log_dir):
    model = nn.ModuleDict({"equal": Holder(torch.ones(4)), "corrupt": Holder(torch.ones(4))})
    if dist.get_rank() == 1:
        model["corrupt"].weight.data[2] = math.inf
    one_step(model, config(["weight"]), log_dir)


@case(2)
def extremes(log_dir):
    model = nn.ModuleDict({"finite": nn.Identity(), "nan": nn.Identity()})

    def work():
        model["finite"](torch.tensor([[-1.0, 5.0], [-7.0, 2.0]])[dist.get_rank()])
        model["nan"](torch.tensor([1.0, math.nan])[dist.get_rank()])

    one_step(model, config(["output"]), log_dir, work, per_rank=True)


@case(2)
def on_their_own(log_dir):
    if dist.get_rank() == 1:
        one_step(Holder(torch.ones(3)), config(["weight"], ["numel"]), log_dir, merge=False)


@case(2)
def experts(log_dir):
    """Each rank routes to one expert, and rank 1 alone has a head."""
    rank = dist.get_rank()
    model = nn.ModuleDict({name: nn.Linear(6, 2, bias=False) for name in ("e0", "e1", "idle")})
    if rank == 1:
        model["head"] = nn.Identity()

    def work():
        model[f"e{rank}"](torch.ones(3 + rank, 6)).sum().backward()
        model["idle"](torch.ones(0, 6))
        if rank == 1:
            model["head"](torch.ones(1))

    layers = {"layer_types": ["e0", "e1", "head", "idle"]}
    return one_step(model, config(["output", "wgrad"], ["numel"], layers), log_dir, work)


@case(2)
def restarted_indices(log_dir):
    stage = nn.Sequential(nn.ReLU() if dist.get_rank() == 0 else nn.Tanh())
    settings = config(["output"], ["numel"], r"\.0")
    clashes = one_step(stage, settings, log_dir + "-clash", lambda: stage(torch.ones(1)))
    named = {f"stage{dist.get_rank()}": stage}
    return clashes, one_step(
        named, settings, log_dir, lambda: stage(torch.ones(1 + dist.get_rank()))
    )


@case(2)
def disagreements(log_dir):
    rank = dist.get_rank()

    def attach(settings, folder=log_dir, **options):
        return error_of(lambda: dlinspect.attach(mlp(), settings, folder, **options))

    errors = {
        "frequency": attach(config(freq=1 + rank)),
        "start": attach(config(), start_step=rank),
        "bad on rank 0": attach(config(stats=["max" if rank else "mxa"])),
        "bad on rank 1": attach(config(stats=["mxa" if rank else "max"])),
        "folder": attach(config(), os.path.join(__file__, "runs")),
    }
    one_step(Holder(torch.ones(3)), config(["weight"], ["numel"]), log_dir)
    return errors


@case(2)
def absent_rank(log_dir):
    from datetime import timedelta

    group = dist.new_group()
    error = None
    if dist.get_rank() == 0:
        store = group.get_group_store()
        usual = store.timeout
        store.set_timeout(timedelta(seconds=1))
        error = error_of(lambda: dlinspect.attach(mlp(), config(), log_dir, group=group))
        store.set_timeout(usual)
    return error


@case(2)
def collectives(log_dir):
    counts = []
    for layers in (2, 40):
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(layers)))
        with dlinspect.attach(model, config(freq=2), log_dir) as inspector:
            for _ in range(2):
                with torch.profiler.profile() as profile:
                    train(model, inspector)
                counts.append(sum(event.name.startswith("gloo:") for event in profile.events()))
    return counts


@case(2)
def equal_shards(log_dir):
    mesh = init_device_mesh("cpu", (2,))
    model = Holder(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    model.forward = lambda: model.weight * math.nan
    one_step(model, config(["output"], ["nan_count"]), log_dir, model)


@case(2)
def join(log_dir):
    model = nn.parallel.DistributedDataParallel(mlp())
    with model.join():
        return one_step(model, config(["output"]), log_dir, lambda: train(model))


@case(4)
def placements(log_dir):
    mesh = init_device_mesh("cpu", (4,))
    values = torch.arange(1.0, 6.0)  # shards of 2, 2, 1 and 0
    model = nn.ModuleDict({name: nn.Identity() for name in ("shard", "replicate", "partial")})
    model["weights"] = Holder(distribute_tensor(values, mesh, [Shard(0)]))

    def work():
        model["shard"](distribute_tensor(values, mesh, [Shard(0)]))
        model["replicate"](distribute_tensor(values, mesh, [Replicate()]))
        model["partial"](DTensor.from_local(values, mesh, [Partial()]))

    return one_step(model, config(["output", "weight"]), log_dir, work)


@case(4)
def megatron_shards(log_dir):
    """Two tensor-parallel groups of two, which are replicas of each other."""
    group, _ = dist.new_subgroups(2)
    model = nn.ModuleDict(
        {"norm": Holder(torch.ones(4)), "fc": Holder(torch.ones(4) + group.rank())}
    )
    model["fc"].weight.tensor_model_parallel = True
    settings = config(["weight"], ["l1_norm"])
    one_step(model, settings, log_dir, tensor_parallel_group=group)
    one_step(model, settings, f"{log_dir}-group{dist.get_rank() // 2}", group=group)
