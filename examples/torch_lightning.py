"""Lightning on tntcomm. Lightning starts the ranks itself, unless a launcher has.

python examples/torch_lightning.py 2
tntcomm run -n 2 examples/torch_lightning.py 2
"""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import tntcomm.torch  # noqa: F401


class Regression(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.layers(x), x.sin().sum(dim=1, keepdim=True))
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main(ranks: int) -> None:
    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader(torch.randn(240, 4), batch_size=240 // ranks)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DDPStrategy(process_group_backend="tntcomm"),
        max_epochs=30,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), batches)
    trainer.print(f"{torch.distributed.get_backend()}: loss {trainer.callback_metrics['loss']:.4f}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
