"""Training jobs whose work is sleep, so that a loaded machine leaves their timing much as it is."""

import logging
import time
from collections import defaultdict
from contextlib import contextmanager

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from dlinspect.lightning import StragglerDetectionCallback

LOGGER = "nemo_logger.StragglerDetectionCallback"
# Three are enough, unless the machine is busy.
MOST_REPORTS = 12


@torch.library.custom_op("straggler_tests::work", mutates_args=())
def work(x: torch.Tensor, forward_s: float, backward_s: float) -> torch.Tensor:
    time.sleep(forward_s)
    return x.clone()


work.register_fake(lambda x, forward_s, backward_s: torch.empty_like(x))
work.register_autograd(
    lambda ctx, gradient: (work(gradient, ctx.backward_s, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backward_s", inputs[2]),
)


def delays(**seconds):
    return defaultdict(float, seconds)


class Block(nn.Linear):
    def __init__(self, forward_s, backward_s):
        super().__init__(4, 4)
        self.seconds = forward_s, backward_s

    def forward(self, x):
        return work(super().forward(x), *self.seconds)


def network(delay, scale=1.0, buffer=False):
    """20 ms forward and 40 ms backward. FSDP waits between the two blocks."""
    torch.manual_seed(0)
    seconds = 0.01 * scale + delay["forward"] / 2, 0.02 * scale + delay["backward"] / 2
    net = nn.Sequential(Block(*seconds), Block(*seconds))
    if buffer:
        net.register_buffer("broadcast_in_each_forward", torch.zeros(1))
    return net


def shard(net, mesh=None):
    for module in (*net, net):
        fully_shard(module, mesh=mesh)
    return net


def optimizer_for(model, delay):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_post_hook(lambda *_: time.sleep(delay["optimizer"]))
    return optimizer


class Batches(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(self.delay["data"])
        return torch.ones(2, 4)


class Module(lightning.LightningModule):
    def __init__(self, delay, manual=False, **options):
        super().__init__()
        self.delay = delay
        self.net = network(delay, **options)
        self.automatic_optimization = not manual

    def configure_model(self):
        if self.device_mesh is not None:
            shard(self.net, self.device_mesh["data_parallel"])

    def training_step(self, batch):
        time.sleep(self.delay["late"] if self.global_step >= 20 else 0)
        loss = self.net(batch).square().mean()
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return optimizer_for(self, self.delay)


def has_seen_enough(history, reports):
    return len(history) >= reports or any(verdict.kind == "straggler" for verdict in history[-1])


class Watched(StragglerDetectionCallback):
    """Keeps each report's verdicts, and ends the fit when it has seen enough."""

    def __init__(self, *args, reports=MOST_REPORTS, **options):
        super().__init__(*args, **options)
        self.reports, self.history = reports, []

    def on_train_batch_end(self, trainer, *args):
        before = self.verdicts
        super().on_train_batch_end(trainer, *args)
        if self.verdicts is not before:
            self.history.append(self.verdicts)
            trainer.should_stop = has_seen_enough(self.history, self.reports)


def trainer_for(callbacks, parallel=None, **options):
    options = {
        "accelerator": "cpu",
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "use_distributed_sampler": False,
        "logger": False,
        "max_epochs": 1,
        **options,
    }
    if parallel is not None:
        strategy = DDPStrategy() if parallel == "ddp" else ModelParallelStrategy(2, 1)
        options |= {"strategy": strategy, "devices": 2, "plugins": [TorchElasticEnvironment()]}
    return lightning.Trainer(callbacks=callbacks, **options)


def fit(trainer, module, **options):
    loader = torch.utils.data.DataLoader(Batches(module.delay), batch_size=None)
    trainer.fit(module, loader, **options)


@contextmanager
def log_lines(name=LOGGER):
    """Collects (level, message)."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((record.levelname, record.getMessage()))
    logger = logging.getLogger(name)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
