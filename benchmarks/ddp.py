"""ResNet-18 on five gloo ranks: the hook's step and a server's against plain DDP's, and a rank with faults."""

import argparse
import math
import statistics
import tempfile
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.local_run import ENDLESS, LocalRun, example
from benchmarks.table import Table
from quorumsgd import ddp_hook
from quorumsgd.config.load import load_config
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from tests.ddp.ranks import gloo_ranks

RANKS, FAULTY, TURNS, STEPS_IN_A_TURN, TRAINING_STEPS = 5, 3, 6, 3, 20
JOB = example("resnet18", workers=RANKS, attack="none", worker_momentum=0, eval_every=0, checkpoint_every=0)
PLAIN = "plain DDP"


@cache
def plan() -> Plan:
    return prepare(load_config(JOB))


class Loop:
    def __init__(self, rank: int, rule: str, fault: str | None = None) -> None:
        model = plan().learner.copy(torch.device("cpu")).model.train()
        for parameter in model.parameters() if fault and rank == FAULTY else ():
            parameter.register_hook(FAULTS[fault])
        self._model, self._shard, self._steps = DistributedDataParallel(model), plan().shard(rank), 0
        self._optimizer, self.state = torch.optim.SGD(model.parameters(), lr=JOB["optimizer"]["lr"]), None
        if rule != PLAIN:
            self.state, hook = ddp_hook(self._model, rule, f=1)
            self._model.register_comm_hook(self.state, hook)

    def step(self) -> float:
        inputs, labels = self._shard.batch(self._steps)
        self._optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(self._model(inputs), labels)).backward()
        self._optimizer.step()
        self._steps += 1
        return loss.item()


def flip_a_bit(gradient: Tensor) -> Tensor:
    """One of the exponent's, in one number of each tensor."""
    flipped = gradient.clone(memory_format=torch.contiguous_format)
    flipped.view(-1).view(torch.int32)[torch.randint(gradient.numel(), ())] ^= 1 << int(torch.randint(23, 31, ()))
    return flipped


FAULTS = {"flips bits": flip_a_bit, "sends NaN": lambda gradient: gradient * math.nan}
lasting_loop = cache(Loop)


def timed_steps(rank: int, rule: str) -> list[float]:
    loop, times = lasting_loop(rank, rule), []
    for _ in range(1 + STEPS_IN_A_TURN):
        loop.step()
        times.append(time.perf_counter())
    return [after - before for before, after in pairwise(times)]


def trained(rank: int, rule: str, fault: str | None) -> tuple[float, list[int] | None]:
    """Return the mean loss of the last five steps, and the suspects."""
    torch.manual_seed(rank)
    loop = Loop(rank, rule, fault)
    return statistics.fmean([loop.step() for _ in range(TRAINING_STEPS)][-5:]), loop.state and loop.state.suspects


def served_steps(run: LocalRun) -> list[float]:
    run.process("server", 0).resume()
    run.reach(len(run.metrics()) + 1 + STEPS_IN_A_TURN)
    run.process("server", 0).suspend()
    last = run.metrics()[-1 - STEPS_IN_A_TURN :]
    time.sleep(2 * (last[-1]["seconds"] - last[-2]["seconds"]))  # the workers finish what they were asked
    return [after["seconds"] - before["seconds"] for before, after in pairwise(last)]


def speed(on_all) -> int:
    rules, served = (PLAIN, "median", "auto"), "a server over RPC, with `median`"
    seconds: dict[str, list[float]] = {name: [] for name in (served, *rules)}
    with LocalRun(JOB | {"steps": ENDLESS, "deadline": 600}) as run:
        for _ in range(TURNS):
            seconds[served] += served_steps(run)
            for rule in rules:
                seconds[rule] += on_all(timed_steps, rule)[0]
    table, plain = Table("a step", "seconds", "over plain DDP's"), statistics.median(seconds[PLAIN])
    for name in (*rules, served):
        median = statistics.median(seconds[name])
        table.row(name, f"{median:.2f}", table.against(median / plain, 1.15))
    return table.missed


def faults(on_all) -> int:
    table, clean = Table("rule", f"rank {FAULTY}", "loss", "suspects"), on_all(trained, PLAIN, None)[0][0]
    table.row(PLAIN, "is sound", f"{clean:.2f}", "")
    for rule, fault in [(PLAIN, "flips bits"), *((rule, fault) for rule in ("median", "auto") for fault in FAULTS)]:
        loss, suspects = on_all(trained, rule, fault)[0]
        table.row(rule, fault, table.against(loss, None if rule == PLAIN else round(1.25 * clean, 2)), suspects or "")
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "faults"])
    measure = speed if parser.parse_args().measure == "speed" else faults
    with tempfile.TemporaryDirectory() as folder, gloo_ranks(RANKS, Path(folder)) as on_all:
        return measure(on_all)


if __name__ == "__main__":
    raise SystemExit(main())
