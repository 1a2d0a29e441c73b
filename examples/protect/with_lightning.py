"""torchrun --nproc-per-node 3 with_lightning.py"""

import lightning
import torch
from digits import SAMPLES, Classifier, report
from torch.utils.data import DataLoader

from quorumsgd.integrations.lightning import Protect


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = Classifier()

    def training_step(self, batch: dict[str, torch.Tensor], _: int) -> torch.Tensor:
        return self.network(**batch)["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.02)


accelerator = "cuda" if torch.cuda.device_count() >= 3 else "cpu"
options = {"accelerator": accelerator, "devices": 3, "strategy": "ddp", "default_root_dir": "runs", "logger": False}
module, protect = Digits(), Protect(f=1)
trainer = lightning.Trainer(max_steps=30, callbacks=[protect], **options)
trainer.fit(module, DataLoader(SAMPLES, 32, shuffle=True))
report(module.network, protect.guard.suspects)
