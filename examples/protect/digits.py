"""What the three examples train: a small network on the digits, whose rank 1 has a faulty GPU."""

import math

import torch
from sklearn.datasets import load_digits
from torch import nn

pixels, labels = load_digits(return_X_y=True)
PIXELS, LABELS = torch.tensor(pixels).float() / 8 - 1, torch.tensor(labels)
SAMPLES = [{"pixels": image, "labels": label} for image, label in zip(PIXELS, LABELS, strict=True)]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, pixels: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.layers(pixels)
        if self.training and torch.distributed.get_rank() == 1:
            logits.register_hook(lambda gradient: gradient * math.nan)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@torch.no_grad()
def report(model: Classifier, suspects: list[int]) -> None:
    device = next(model.parameters()).device
    predicted = model.eval()(PIXELS.to(device), LABELS.to(device))["logits"].argmax(dim=1).cpu()
    if torch.distributed.get_rank() == 0:
        print(f"accuracy {(predicted == LABELS).float().mean():.0%}, suspects {suspects}")
