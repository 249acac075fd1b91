"""Low-precision jobs for two ranks. They join the cases of rank_cases.py."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dlinspect
from rank_cases import case
from support import section

MEASURES = ["mse", "underflows%", "mxfp8_scale_inv_std", "mxfp8_sqnr_db_columnwise"]
LOGGING = {"tensors": ["activation", "weight", "gradient"], "stats": MEASURES}
CONFIG = {"s": section("[02]$", LogFp8TensorStats=LOGGING)}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 5))


def train_on(parts, model, log_dir, recipe="fp8_delayed_scaling", settings=CONFIG, share=1):
    """Each step has two micro-batches, of which this process takes `parts`."""
    batches = torch.randn(3, 2, 7, 6, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * share)
    with dlinspect.attach(model, settings, log_dir, optimizer, recipe=recipe) as inspector:
        for batch in batches:
            for part in parts:
                model(batch[part] * (1 + 3 * part)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = [getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters()]
    return weights, inspector.state_dict()["scale"]


@case(2)
def delayed_ddp(log_dir):
    model = nn.parallel.DistributedDataParallel(make_model())
    return train_on([dist.get_rank()], model, log_dir, share=2)


def sharded(compiled):
    model = make_model()
    if compiled:
        model[0].compile(backend="aot_eager")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


@case(2)
def delayed_fsdp(log_dir):
    return train_on([dist.get_rank()], sharded(False), log_dir, share=2)


@case(2)
def delayed_fsdp_compiled(log_dir):
    return train_on([dist.get_rank()], sharded(True), log_dir, share=2)


@case(2)
def mx_tensor_parallel(log_dir):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(), init_device_mesh("cpu", (2,)), plan)
    return train_on([0, 1], model, log_dir, "mxfp8", {})


@case(2)
def delayed_stages(log_dir):
    stage = nn.Linear(6, 2) if dist.get_rank() == 0 else nn.ReLU()
    root = {f"stage{dist.get_rank()}": stage}
    with dlinspect.attach(root, {}, log_dir, recipe="fp8_delayed_scaling") as inspector:
        stage(torch.full((6,), 4.0))
        inspector.step()
    state = inspector.state_dict()
    return state["scale"][state["names"].index("stage0/activation")].item()
