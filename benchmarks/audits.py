"""What audits cost over RPC, and how they do on unlike hardware. Name one of: cost honest unrounded liars."""

import argparse
import logging
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

from quorumsgd.launch.environment import ENVIRONMENT

os.environ.update(ENVIRONMENT)

import torch
from torch import nn

from benchmarks.local_run import ENDLESS, LocalRun, example, paces
from benchmarks.table import Table
from benchmarks.verified import SEEDS, STANDARD, mean, standard
from quorumsgd import run
from quorumsgd.compute.learner import Learner
from quorumsgd.compute.rounding import Rounding
from quorumsgd.messages import ROW
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.record.summary import SUCCESS


def cost() -> int:
    table = Table("model, with 15 workers", "ms a round", "with an audit", "ratio")
    for model in ({"name": "mlp", "hidden": 24}, {"name": "convnet"}):
        job = example("fashion_mnist", model=model, attack="none", rule="scaled_caf", steps=ENDLESS, eval_every=0)
        job["checkpoint_every"] = 0
        with LocalRun(job) as plain, LocalRun(job | {"audit": 1}) as audited:
            for each in (plain, audited):
                each.reach(3)
            without, with_audit = paces([plain, audited], steps=15, turns=12)
        table.row(
            model["name"], f"{1e3 * without:.1f}", f"{1e3 * with_audit:.1f}", table.against(with_audit / without, 1.1)
        )
    return table.missed


def convnet_with_batch_norm() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 8), *block(8, 16), nn.Flatten(), nn.Dropout(0.2), nn.Linear(256, 10))


@dataclass
class Seen:
    gaps: list[float] = field(default_factory=list)  # of each audit, as a share of the length
    suspects: int = 0  # audits after which the worker was one
    computed: int = 0


@contextmanager
def unlike_hardware() -> Iterator[Seen]:
    """For a run in one process. The server does not take the workers to be alike, and computes without oneDNN."""
    seen, result, mismatch = Seen(), Recomputer.result, Recomputer.mismatch

    def with_other_kernels(self, task):
        seen.computed += 1
        torch.backends.mkldnn.enabled = False
        try:
            return result(self, task)
        finally:
            torch.backends.mkldnn.enabled = True

    def noted(self, claim, own):
        found = mismatch(self, claim, own)
        seen.gaps.append(float(claim.gap(own.tensors[ROW]).norm() / own.tensors[ROW].norm()))
        seen.suspects += self.is_suspect(claim.worker)
        return found

    with (
        mock.patch.object(Rounding, "of", return_value=Rounding()),
        mock.patch.multiple(Recomputer, result=with_other_kernels, mismatch=noted),
    ):
        yield seen


def bans(summary: dict[str, Any]) -> list[int]:
    return [worker["banned"] for worker in summary["workers"] if worker["banned"] is not None]


def report_honest(summary: dict[str, Any], seen: Seen) -> int:
    table, audits = Table("what", "measured"), len(seen.gaps)
    table.row("rounds", f"{summary['steps']:,}, {summary['status']}, at {summary['accuracy']:.1%}")
    table.row("bans", table.against(len(bans(summary)), 0, digits=0))
    table.row("audits", f"{audits:,}")
    table.row("results that differ from the server's", table.against(sum(map(bool, seen.gaps)), 1, True, digits=0))
    table.row("by more than the tolerance", f"{sum(gap > 0.01 for gap in seen.gaps):,}")
    table.row("the median difference, as a share of the length", f"{statistics.median(seen.gaps):.2g}")
    table.row("the largest", f"{max(seen.gaps):.2g}")
    table.row("audits that leave a worker under suspicion", f"{seen.suspects:,}")
    table.row("gradients that the server computes for an audit", f"{seen.computed / audits:.2f}")
    return table.missed


def honest(rounds: int) -> int:
    job = {"data": "fashion_mnist", "model": convnet_with_batch_norm, "workers": 3, "f": 1, "batch": 16}
    job |= {"precision": "bfloat16", "wire": "bfloat16", "steps": rounds, "transport": "inprocess"}
    with unlike_hardware() as seen:
        summary = run(job | {"eval_every": 0, "checkpoint_every": 0, "optimizer": {"lr": 0.05}})
    return report_honest(summary, seen)


def unrounded() -> int:
    """The extreme: on the standard test the server computes in bfloat16, and the workers round nothing at all."""
    gradient = Learner.gradient

    def in_float32_on_workers(self, *arguments, **keywords):
        is_worker = torch.backends.mkldnn.enabled
        return gradient(replace(self, precision="float32") if is_worker else self, *arguments, **keywords)

    with unlike_hardware() as seen, mock.patch.object(Learner, "gradient", in_float32_on_workers):
        summary = standard(1, 1600, precision="bfloat16", batched=False, audit=15)
    return report_honest(summary, seen)


def liars(steps: int, seeds: list[int], precisions: list[str], most: float) -> int:
    """`within_tolerance` on the standard test. A low `most` keeps it near what the drift test allows."""
    table = Table("precision", "liars banned", "by step", "the clean hash", "points lost", "backdoor, %")
    attack = {"name": "within_tolerance", "goal": "pixel_backdoor", "most": most}
    for precision in precisions:
        job = partial(standard, steps=steps, precision=precision, batched=False)
        with unlike_hardware():
            runs = [job(seed, attack=attack) for seed in seeds]
        clean = [job(seed, f=0) for seed in seeds]
        banned = [step for summary in runs for step in bans(summary)]
        same = sum(one["model_sha256"] == other["model_sha256"] for one, other in zip(runs, clean, strict=True))
        table.row(
            precision,
            f"{len(banned)} of {STANDARD['f'] * len(seeds)}",
            max(banned, default=""),
            f"{same} of {len(seeds)}",
            table.against(100 * (mean(clean, "accuracy") - mean(runs, "accuracy")), 0.3),
            table.against(100 * mean(runs, SUCCESS), 10, digits=1),
        )
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    options = {each: measures.add_parser(each.__name__) for each in (cost, honest, unrounded, liars)}
    for measure, own in options.items():
        own.set_defaults(measure=measure)
    options[honest].add_argument("--rounds", type=int, default=20_000)
    options[liars].add_argument("--steps", type=int, default=400)
    options[liars].add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    options[liars].add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    options[liars].add_argument("--most", type=float, default=0.3, help="the longest lie, as a share of the length")
    arguments = vars(parser.parse_args())
    logging.getLogger("quorumsgd").setLevel(logging.ERROR)
    return arguments.pop("measure")(**arguments)


if __name__ == "__main__":
    raise SystemExit(main())
