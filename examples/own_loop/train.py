"""A site with its own loop. Start `quorumsgd server job.yaml --out run`, and `python train.py RANK` for each site."""

import sys
from pathlib import Path

import torch
from net import build
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import quorumsgd

rank = int(sys.argv[1])
images, labels = (torch.tensor(each[rank::4]) for each in load_digits(return_X_y=True))
images = images.float() / 16
loader = DataLoader(TensorDataset(images[:350], labels[:350]), batch_size=25, shuffle=True)
net = build()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)


def train(model):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return loss


@torch.no_grad()
def evaluate(model):
    outputs, targets = model(images[350:]), labels[350:]
    return {"loss": cross_entropy(outputs, targets, reduction="none"), "accuracy": outputs.argmax(1) == targets}


quorumsgd.join(Path(__file__).with_name("job.yaml"), rank=rank, model=net, train=train, evaluate=evaluate)
print(f"site {rank}: the final model's accuracy is {evaluate(net.eval())['accuracy'].float().mean():.1%}")
