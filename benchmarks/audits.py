"""What audits cost over RPC, and whether they ever ban an honest worker. Name one of: cost honest."""

import argparse
import logging
import os
import time
from unittest import mock

from quorumsgd.launch.environment import ENVIRONMENT

os.environ.update(ENVIRONMENT)

from torch import nn

from benchmarks.local_run import ENDLESS, LocalRun, example, paces
from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.hardware.devices import torch_threads
from quorumsgd.ps.verify.recompute import Recomputer


def cost() -> int:
    table = Table("model, with 15 workers", "ms a round", "with an audit", "ratio")
    for model in ({"name": "mlp", "hidden": 24}, {"name": "convnet"}):
        job = example("fashion_mnist", model=model, attack="none", rule="auto", steps=ENDLESS, eval_every=0)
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


def honest(rounds: int) -> int:
    """The workers compute on one thread, and the server repeats their work on two."""
    reply, mismatch, gaps, repeats = Recomputer.result, Recomputer.mismatch, list[float](), list[int]()

    def on_two_threads(self, task):
        repeats.append(task.shard)
        with torch_threads(2):
            return reply(self, task)

    def noting_the_gap(self, task, claimed, own):
        gaps.append(float((claimed["row"] - own["row"]).norm() / own["row"].norm()))
        return mismatch(self, task, claimed, own)

    job = {"data": "fashion_mnist", "model": convnet_with_batch_norm, "workers": 3, "f": 1, "audit": 1, "batch": 16}
    job |= {"precision": "bfloat16", "wire": "bfloat16", "steps": rounds, "transport": "inprocess", "threads": 1}
    started = time.monotonic()
    with mock.patch.multiple(Recomputer, result=on_two_threads, mismatch=noting_the_gap):
        summary = run(job | {"eval_every": 0, "checkpoint_every": 0, "optimizer": {"lr": 0.05}})
    table = Table("what", "measured")
    table.row("rounds", f"{summary['steps']:,}, {summary['status']}, at {summary['accuracy']:.1%}")
    table.row("bans", table.against(sum(each["banned"] is not None for each in summary["workers"]), 0, digits=0))
    table.row("replies that differ from the server's", f"{sum(gap > 0 for gap in gaps):,} of {len(gaps):,}")
    table.row("the largest difference, as a share of the length", f"{max(gaps):.2g}")
    table.row("gradients that the server computes in a round", table.against(len(repeats) / rounds, 1.005, digits=3))
    table.row("seconds", f"{time.monotonic() - started:.0f}")
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cost", "honest"])
    parser.add_argument("--rounds", type=int, default=20_000)
    arguments = parser.parse_args()
    logging.getLogger("quorumsgd").setLevel(logging.ERROR)
    return cost() if arguments.measure == "cost" else honest(arguments.rounds)


if __name__ == "__main__":
    raise SystemExit(main())
