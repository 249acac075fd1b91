"""ThroughputMeter and ThroughputCallback, on a clock that the tests move."""

import csv
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dlinspect
from commands import answer
from dlinspect import InspectWarning, ThroughputMeter
from support import llama_loss, tiny_llama, tokens


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(dlinspect._throughput, "perf_counter", lambda: clock.now)
    return clock


def test_the_meter_agrees_with_the_command(clock):
    meter = ThroughputMeter(
        "llama3-8b", accelerator="h100", num_accelerators=8, replicas=4, window=2
    )
    assert meter.step((1, 8192)) == {}
    for seconds in (9, 1, 3):
        meter.add(torch.zeros(1, 8192, dtype=torch.long))
        with meter.paused():
            clock.now += 100
        clock.now += seconds
        metrics = meter.step({"input_ids": torch.zeros(2, 8192, dtype=torch.long)})
    flags = ["-s", 6, "-l", 8192, "-n", 8, "--model", "llama3-8b", "--accelerator", "h100"]
    expected = answer("sps2mfu", *flags) | {"step_time_s": 2}
    assert len(metrics) == 4
    assert metrics == pytest.approx({name: expected[name] for name in metrics})


def test_nothing_is_guessed(clock, monkeypatch):
    with pytest.warns(InspectWarning, match="no Hugging Face config"):
        meter = ThroughputMeter(torch.nn.Linear(1, 1))
    meter.step((1, 1))
    clock.now += 2
    assert meter.step((3, 4)) == {"step_time_s": 2, "tokens_per_s": 6}
    with pytest.raises(TypeError, match="cannot count the tokens"):
        meter.add(torch.ones(2, 3))
    with pytest.raises(ValueError, match="window is 0; pass 1 or more"):
        ThroughputMeter(window=0)
    with pytest.raises(TypeError, match="num_accelerators is '8'; pass a whole number"):
        ThroughputMeter(num_accelerators="8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Acme X1")
    with pytest.raises(ValueError, match=r"Acme X1.*pass peak_tflops"):
        ThroughputMeter("llama3-8b")


def test_over_the_peak(clock):
    meter = ThroughputMeter(flops_per_token=2e12, peak_tflops=1, window=1)
    meter.step((1, 1))
    clock.now += 1
    with pytest.warns(InspectWarning, match="200.0% is over 100%"):
        meter.step((1, 1))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_the_callback(clock):
    import lightning

    from dlinspect.lightning import ThroughputCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama = tiny_llama()

        def training_step(self, batch):
            clock.now += 0.5
            return llama_loss(self.llama, batch)

        def validation_step(self, batch):
            clock.now += 100

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        logger=lightning.pytorch.loggers.CSVLogger("."),
        callbacks=[ThroughputCallback(peak_tflops=1)],
        enable_progress_bar=False,
    )
    batches = torch.utils.data.DataLoader([tokens(seed) for seed in range(6)], batch_size=None)
    trainer.fit(module, batches, batches)

    module.llama.config.save_pretrained("model")
    mfu = answer("sps2mfu", "-s", 4, "-l", 8, "-n", 1, "-t", 1, "--model", "model")["mfu"]
    with Path(trainer.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["step"] for row in rows] == ["1", "3", "5"]
    assert {float(row["throughput/tokens_per_s"]) for row in rows} == {32}
    assert [float(row["throughput/mfu"]) for row in rows] == pytest.approx([mfu] * 3)
    assert trainer.callback_metrics["throughput/mfu"] == pytest.approx(mfu)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"input_ids": [[101, 2000], [4, 5]]}, 4),
        ({"input_ids": [101, 2000]}, 2),
        ({"input_ids": [[1, 2, 3], [4], []]}, 4),
        ({"input_ids": [torch.arange(3), torch.arange(5)]}, 8),
        ({"input_ids": torch.ones(2, 3, dtype=torch.long).numpy()}, 6),
        ([[101, 2000], [4, 5]], 4),
        (([[1, 2, 3], [4, 5, 6]], [0, 1]), 6),
        ([torch.ones(2, 3, dtype=torch.long), torch.ones(2)], 6),
        (torch.Size([3, 4]), 12),
    ],
)
def test_batches_of_every_kind(clock, batch, count):
    meter = ThroughputMeter()
    meter.step(batch)
    clock.now += 1
    assert meter.step(batch)["tokens_per_s"] == count


def test_what_could_be_miscounted_is_refused():
    with pytest.raises(TypeError, match="pass sizes as the tuple"):
        ThroughputMeter().add([101, 2000])
    with pytest.raises(ValueError, match="replicas=8 is above num_accelerators=2"):
        ThroughputMeter(replicas=8, num_accelerators=2)
