"""`protect` on five gloo ranks. Name some of: speed faults sound. The last two need Debian's `fortunes`."""

import statistics
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

from benchmarks.consortia import FORTUNES
from benchmarks.plain import mlp
from benchmarks.table import Table
from quorumsgd import protect
from tests.ddp.jobs import FAULTS, FAULTY, Fault, mesh_of
from tests.ddp.ranks import gloo_ranks

RANKS, TURNS, FAULTY_STEPS, SOUND_STEPS, STEPS_BETWEEN_SPIKES = 5, 40, 300, 5000, 250
MLPS = {"small": [11, 28, 3], "large": [370, 1900, 1300, 3]}  # their widths, for `benchmarks.interfaces`
NOISE, FREAK = "random bytes", "one control character throughout"


class Transformer(nn.Module):
    """It predicts the next byte."""

    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Parameter(torch.zeros(length, width))
        layer = {"nhead": 4, "dim_feedforward": 4 * width, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, **layer) for _ in range(layers))
        self.head, self.mask = nn.Linear(width, 128), nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens[:, :-1]) + self.places
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


@cache
def timed_job(name: str, rule: str | None):
    """Return a function that makes one step, on random samples."""
    torch.manual_seed(0)
    if name == "ResNet-18 under DDP":
        model = DistributedDataParallel(resnet18(num_classes=10))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

        def loss() -> Tensor:
            return nn.functional.cross_entropy(model(torch.randn(32, 3, 28, 28)), torch.randint(10, (32,)))
    elif name in MLPS:
        model = DistributedDataParallel(mlp(MLPS[name]))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

        def loss() -> Tensor:
            return nn.functional.cross_entropy(model(torch.randn(32, MLPS[name][0])), torch.randint(3, (32,)))
    else:
        model = Transformer(256, 4, 64)
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh_of("fsdp", "cpu"))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

        def loss() -> Tensor:
            return model(torch.randint(128, (8, 65)))

    if rule:
        protect(model, f=1, rule=rule)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def timed_turns(rank: int, name: str, rules: list[str | None], clock=time.perf_counter) -> list[list[float]]:
    """The jobs take turns step by step, so that a drift of the machine hits all alike."""
    steps, seconds = [timed_job(name, rule) for rule in rules], [[] for _ in rules]
    torch.manual_seed(rank)
    for _ in range(2 + TURNS):  # DDP makes its buckets in the first two
        for step, own in zip(steps, seconds, strict=True):
            torch.distributed.barrier()
            started = clock()
            step()
            torch.distributed.barrier()
            own.append(clock() - started)
    return [own[2:] for own in seconds]


def speed(on_all) -> int:
    """The means include the checks of the weights."""
    table = Table("a step", "plain, seconds", "with", "ratio")
    jobs = {"ResNet-18 under DDP": {"auto": 1.03, "median": None}, "a transformer under FSDP2": {"auto": 1.05}}
    for name, bounds in jobs.items():
        plain, *protected = map(statistics.fmean, on_all(timed_turns, name, [None, *bounds])[0])
        for (rule, most), seconds in zip(bounds.items(), protected, strict=True):
            table.row(name, f"{plain:.3f}", f"`{rule}`", table.against(seconds / plain, most, digits=3))
    return table.missed


@cache
def text() -> Tensor:
    names = ("wisdom", "people", "science", "work", "politics", "computers")
    return torch.tensor(list(b"".join((FORTUNES / name).read_bytes() for name in names))) % 128


def trained(rank: int, is_protected: bool, fault: str | None, steps: int, odd_batch: str | None = None):
    """Return the held-out loss, the suspects, the steps that left a rank out, and the later half's highest loss."""
    torch.manual_seed(1)
    model, (held_out, training) = Transformer(32, 1, 16), text().split([17_000, len(text()) - 17_000])
    wrapper, faulty = DistributedDataParallel(model), Fault(model, fault)
    guard, optimizer = protect(wrapper) if is_protected else None, torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    torch.manual_seed(100 + rank)
    steps_with_a_gap, losses = 0, []
    for step in range(steps):
        if fault and (rank, step) == (FAULTY, steps // 6):
            faulty.strike()
        tokens = training[torch.randint(len(training) - 17, (16, 1)) + torch.arange(17)]
        (rate,) = schedule.get_last_lr()
        spike, since = divmod(step, STEPS_BETWEEN_SPIKES)
        if odd_batch and since == 100 and spike % RANKS == rank:
            tokens = torch.randint_like(tokens, 128) if odd_batch == NOISE else torch.full_like(tokens, 1 + spike)
        optimizer.zero_grad()
        (loss := wrapper(tokens)).backward()
        optimizer.param_groups[0]["lr"] = 0.2 if odd_batch and since == 200 and spike < 18 else rate
        optimizer.step()
        optimizer.param_groups[0]["lr"] = rate
        schedule.step()
        steps_with_a_gap += guard is not None and (guard.weights is None or bool((guard.weights == 0).any()))
        losses.append(loss.item())
    with torch.no_grad():
        return (
            model(held_out.view(-1, 17)).item(),
            guard and guard.suspects,
            steps_with_a_gap,
            max(losses[steps // 2 :]),
        )


def faults(on_all) -> int:
    clean = on_all(trained, False, None, FAULTY_STEPS)[0][0]
    table = Table(f"rank {FAULTY}", "plain DDP's loss", "with `protect`", f"over the clean run's {clean:.3f}", "named")
    for fault in FAULTS:
        (plain, *_), (loss, suspects, *_) = (on_all(trained, each, fault, FAULTY_STEPS)[0] for each in (False, True))
        table.row(fault, f"{plain:.3f}", f"{loss:.3f}", table.against(loss / clean, 1.02, digits=3), suspects)
        table.missed += suspects != [FAULTY]
    return table.missed


def sound(on_all, odd_batches: tuple[str, ...] = (NOISE, FREAK)) -> int:
    """Spikes come from steps at 20 times the first rate, and from an odd batch at one rank."""
    table = Table("odd batches", "final loss", "the highest of the later half", "steps that left a rank out", "named")
    for odd_batch in odd_batches:
        results = on_all(trained, True, None, SOUND_STEPS, odd_batch)
        (loss, suspects, gaps, _), highest = results[0], max(each[3] for each in results)
        left_out = table.against(gaps, 0 if odd_batch == NOISE else None, digits=0)
        table.row(odd_batch, f"{loss:.3f}", f"{highest:.1f}", left_out, suspects or "none")
        table.missed += len(suspects)
    return table.missed


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (speed, faults, sound)}
    with tempfile.TemporaryDirectory() as folder, gloo_ranks(RANKS, Path(folder)) as ranks:
        raise SystemExit(sum(measures[name](ranks) for name in sys.argv[1:] or measures))
