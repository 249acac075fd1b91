"""dlinspect in a Lightning Trainer. Run: .venv/bin/python examples/lightning_trainer.py"""

from pathlib import Path

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import dlinspect
import python_manual
from dlinspect.lightning import InspectCallback
from tiny_transformer import TinyTransformer, next_byte_loss

CONFIG = Path(__file__).resolve().parents[1] / "configs" / "projections.yaml"


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = TinyTransformer()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return next_byte_loss(self.net, batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    data = TensorDataset(python_manual.sample(python_manual.as_bytes(), 320, 65))
    trainer = lightning.Trainer(
        max_epochs=1,
        devices=1,
        accumulate_grad_batches=2,
        precision="bf16-mixed",
        enable_checkpointing=False,
        callbacks=[InspectCallback(CONFIG)],  # its values also go to the trainer's loggers
    )
    trainer.fit(LanguageModel(), DataLoader(data, batch_size=8))

    rows = dlinspect.read("dlinspect_runs")
    print(f"{len(rows):,} values over {rows[-1]['step'] + 1} steps; the last is {rows[-1]}")


if __name__ == "__main__":
    main()
