"""The default for private data. Name some of: consortia uneven cost."""

import argparse
import copy
import logging
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from benchmarks.consortia import CONSORTIA, Consortium
from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.bench.grid import read_grid
from quorumsgd.data.samples import ArraySamples, Data, Images, Indices
from quorumsgd.record.json_lines import METRICS, read_lines
from quorumsgd.registry import DATASETS

QUIET = {"transport": "inprocess", "batched": True, "checkpoint_every": 0}
STANDARD = read_grid(Path("standard")).base | QUIET | {"eval_every": 0, "eval_batch": 2000}


@contextmanager
def trained(keys: dict[str, Any]) -> Iterator[tuple[dict[str, Any], Path]]:
    with tempfile.TemporaryDirectory() as folder:
        yield run(keys, folder), Path(folder)


def job_of(consortium: Consortium, first: int) -> dict[str, Any]:
    """Each site trains on 60% of its rows and tests on 15%. No process sees the rest."""
    sites = consortium.sites[first:]

    def part(rank: int, start: float, end: float) -> TensorDataset:
        return TensorDataset(*(each[int(start * len(each)) : int(end * len(each))] for each in sites[rank]))

    def data(rank: int | None) -> Any:
        return (None, None) if rank is None else (part(rank, 0, 0.6), part(rank, 0.6, 0.75))

    parts = {"data": data, "model": copy.deepcopy(consortium.model), "loss": consortium.loss, "workers": len(sites)}
    return QUIET | parts | consortium.keys


@torch.no_grad()
def losses(consortium: Consortium, file: Path) -> torch.Tensor:
    """Of the five honest sites, on the rows that no process has seen."""
    model = copy.deepcopy(consortium.model)
    model.load_state_dict(load_file(file))
    unseen = [[each[int(0.75 * len(each)) :] for each in site] for site in consortium.sites[1:]]
    return torch.stack([consortium.loss(model(inputs), targets) for inputs, targets in unseen])


def consortia(seeds: Sequence[int]) -> int:
    """Each ratio is that of the worst site in the worst seed."""
    headings = ("the plain model is chosen", "loss / the plain mean's", "the guarded model's / the plain mean's")
    table = Table("consortium", *headings, "with `reverse`: loss / the guarded model's")
    for name, make in CONSORTIA.items():
        plain_wins, default, guarded, attacked = 0, [], [], []
        for seed in seeds:
            torch.manual_seed(seed)
            consortium = make()
            with trained(job_of(consortium, 1) | {"seed": seed, "rule": "average"}) as (_, folder):
                mean = losses(consortium, folder / "model.safetensors")
            with trained(job_of(consortium, 1) | {"seed": seed, "f": 1}) as (summary, folder):
                plain_wins += summary["chosen"] == "plain"
                default.append(losses(consortium, folder / "model.safetensors") / mean)
                guarded.append(losses(consortium, folder / "guarded.safetensors") / mean)
            with trained(job_of(consortium, 0) | {"seed": seed, "f": 1, "attack": "reverse"}) as (_, folder):
                chosen, safe = (losses(consortium, folder / f"{each}.safetensors") for each in ("model", "guarded"))
                attacked.append(chosen / safe)
        worst = [float(torch.stack(ratios).max()) for ratios in (default, guarded, attacked)]
        cells = [table.against(worst[0], 1.1), f"{worst[1]:.2f}", table.against(worst[2], 1.1)]
        table.row(f"`{name}`", f"{plain_wins} of {len(seeds)}", *cells)
    return table.missed


def long_tailed(ratio: float = 50) -> Data:
    """Fashion-MNIST, with each class rarer than the one before, in the test set too."""
    data = DATASETS.find("fashion_mnist", "data").factory()

    def thinned(samples: Images) -> Images:
        is_kept = np.random.default_rng(0).random(len(samples)) < ratio ** (-samples.targets / 9)
        pixels = samples.stored(np.flatnonzero(is_kept)).numpy()
        return Images(ArraySamples(pixels, samples.targets[is_kept]), samples.pixels)

    return replace(data, train=thinned(data.train), test=thinned(data.test))


def two_classes_each(labels: Indices, workers: int, rng: np.random.Generator) -> list[Indices]:
    """Each worker gets two of the equal runs into which the samples are cut once they are sorted by class."""
    runs = np.array_split(labels.argsort(kind="stable"), 2 * workers)
    return [np.concatenate([runs[one], runs[other]]) for one, other in rng.permutation(len(runs)).reshape(-1, 2)]


def uneven(seeds: Sequence[int]) -> int:
    headings = ("the plain mean", "the default", "points lost", "the plain model is chosen")
    table = Table("the standard test with no attack", *headings)
    cases = {
        "as it is": {},
        "classes of 50 to 1": {"data": long_tailed},
        "two classes each": {"split": two_classes_each},
    }
    for name, keys in cases.items():
        plain = [run(STANDARD | keys | {"seed": seed, "rule": "average"}) for seed in seeds]
        voted = [run(STANDARD | keys | {"seed": seed, "audit": False}) for seed in seeds]
        mean, default = (100 * statistics.fmean(each["accuracy"] for each in runs) for runs in (plain, voted))
        plain_wins = sum(each["chosen"] == "plain" for each in voted)
        cells = [f"{mean:.1f}", table.against(default, None if keys else 82.3, at_least=True, digits=1)]
        table.row(name, *cells, table.against(mean - default, 1, digits=1), f"{plain_wins} of {len(seeds)}")
    return table.missed


def cost(seeds: Sequence[int]) -> int:
    """Each keeps its best time. A run has 100 steps and one evaluation."""
    table = Table("the standard test", "ms a step, `rule: guarded`", "with the vote", "ratio", "bytes / its bytes")
    for name, keys in {"batched": {}, "`grpc`": {"transport": "grpc", "batched": False}}.items():
        seconds, sent = defaultdict[str, list[float]](list), {}
        for _, rule in product(seeds, ("guarded", "auto")):
            with trained(STANDARD | keys | {"steps": 100, "audit": False, "rule": rule}) as (summary, folder):
                seconds[rule].append(summary["seconds"])
                sent[rule] = sum(record["bytes_sent"] for record in read_lines(folder / METRICS))
        alone, voted = (10 * min(seconds[rule]) for rule in ("guarded", "auto"))
        cells = [f"{alone:.1f}", f"{voted:.1f}", table.against(voted / alone, 2.1)]
        table.row(name, *cells, f"{sent['auto'] / sent['guarded']:.2f}")
    return table.missed


if __name__ == "__main__":
    logging.getLogger("quorumsgd").setLevel(logging.ERROR)
    measures = {measure.__name__: measure for measure in (consortia, uneven, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(measures))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    arguments = parser.parse_args()
    raise SystemExit(sum(measures[name](arguments.seeds) for name in arguments.parts))
