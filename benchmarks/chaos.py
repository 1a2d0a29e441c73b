"""2,000 rounds of 15 hand-started workers, of which up to 3 at a time are killed or frozen by a seeded plan.

Under the default rule, all but one are then killed or frozen for good.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.local_run import ENDLESS, LocalRun, Tail, example, paces, until
from benchmarks.table import Table
from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.system.processes import die_with

STEPS, WORKERS, F, DEADLINE = 2000, 15, 3, 1.0
STEPS_BETWEEN_FAULTS, STEPS_BETWEEN_LOSSES = 20, 10
JOB = example("fashion_mnist", steps=STEPS, attack="none", deadline=DEADLINE)
JOB["schedule"] |= {"milestones": [1500]}
FORKS = multiprocessing.get_context("forkserver")  # a restart then takes a moment, not seconds of importing


def command(arguments: list[str], folder: Path) -> None:
    from quorumsgd.cli import main

    die_with(os.getppid())
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.exit(main(arguments))


class Cluster:
    def __init__(self, stack: ExitStack, job: dict[str, Any]) -> None:
        self.folder, self._stack = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack
        cluster = {"servers": [self._reserve_port()], "workers": [self._reserve_port() for _ in range(WORKERS)]}
        (self.folder / "job.yaml").write_text(yaml.safe_dump(job | {"keys": "keys", "cluster": cluster}))
        self.metrics, self.events = (Tail(self.folder / f"out/{name}.jsonl") for name in ("metrics", "events"))
        self.start("keys").join()
        self.workers = [self.start("worker", "--rank", str(rank), "--no-copy") for rank in range(WORKERS)]
        self.server = self.start("server", "--out", "out")

    def start(self, name: str, *arguments: str) -> multiprocessing.Process:
        process = FORKS.Process(target=command, args=([name, "job.yaml", *arguments], self.folder))
        process.start()
        self._stack.callback(process.join)
        self._stack.callback(process.kill)
        return process

    def joins(self, rank: int) -> int:
        return sum((event["kind"], event["worker"]) == ("joined", rank) for event in self.events())

    def reach(self, step: int) -> None:
        until(lambda: len(self.metrics()) >= step or not self.server.is_alive())

    def _reserve_port(self) -> str:
        hold = self._stack.enter_context(socket.socket())
        hold.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        hold.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{hold.getsockname()[1]}"


def with_faults(cluster: Cluster, seed: int, last_step: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Strike until that step. Return the server's memory and open files at each fault, and the workers left sound."""
    chance, server = random.Random(seed), psutil.Process(cluster.server.pid)
    faults: dict[int, tuple[str, int]] = {}  # by rank: the kind, and the step at which to mend it
    returning: dict[int, int] = {}  # restarted workers, with their joins so far; they are faulty until they join
    usage, next_fault, end = [], 50, time.monotonic() + 1800
    while (step := len(cluster.metrics())) < last_step:
        if not cluster.server.is_alive() or time.monotonic() > end:
            raise RuntimeError((cluster.folder / "log.txt").read_text())
        returning = {rank: joins for rank, joins in returning.items() if cluster.joins(rank) == joins}
        for rank in [rank for rank, (_, due) in faults.items() if step >= due]:
            if faults.pop(rank)[0] == "freeze":
                psutil.Process(cluster.workers[rank].pid).resume()
            else:
                returning[rank] = cluster.joins(rank)
                cluster.workers[rank].kill()
                cluster.workers[rank].join()
                cluster.workers[rank] = cluster.start("worker", "--rank", str(rank), "--no-copy")
        if step >= next_fault and len(faults) + len(returning) < F:
            rank = chance.choice([rank for rank in range(WORKERS) if rank not in faults | returning])
            faults[rank] = (
                chance.choice(["kill", "freeze", "freeze", "freeze, then kill"]),
                step + chance.randint(20, 60),
            )
            os.kill(cluster.workers[rank].pid, signal.SIGKILL if faults[rank][0] == "kill" else signal.SIGSTOP)
            usage.append((server.memory_info().rss, server.num_fds()))
            next_fault = step + STEPS_BETWEEN_FAULTS
        time.sleep(0.02)
    return usage, [rank for rank in range(WORKERS) if rank not in faults | returning]


def down_to_one(cluster: Cluster, seed: int, sound: list[int]) -> None:
    chance = random.Random(seed)
    survivor = chance.choice(sound)
    for rank in chance.sample([rank for rank in range(WORKERS) if rank != survivor], WORKERS - 1):
        if cluster.workers[rank].is_alive():
            os.kill(cluster.workers[rank].pid, chance.choice([signal.SIGKILL, signal.SIGSTOP]))
        cluster.reach(len(cluster.metrics()) + STEPS_BETWEEN_LOSSES)


def dead_against_alive(job: dict[str, Any]) -> float:
    job = job | {"steps": ENDLESS, "deadline": 600, "patience": 600, "eval_every": 0, "checkpoint_every": 0}
    crashing = job | {"attack": {"name": "crash", "start": 10}, "attackers": F}  # killed workers would be restarted
    with LocalRun(job) as alive, LocalRun(crashing) as bereft:
        for run in (alive, bereft):
            run.reach(20)
        seconds = paces([alive, bereft], steps=30, turns=8)
    return seconds[1] / seconds[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--transport", choices=["rpc", "grpc"], default="rpc")
    parser.add_argument("--rule", default="auto", help="such as median, which goes without a missing worker's data")
    arguments = parser.parse_args()
    job, is_pooled = JOB | {"transport": arguments.transport, "rule": arguments.rule}, arguments.rule == "auto"
    os.environ.update(ENVIRONMENT)
    FORKS.set_forkserver_preload(["torch._dynamo", "quorumsgd.launch.cluster", "quorumsgd.cli.display"])
    with ExitStack() as stack:
        cluster = Cluster(stack, job)
        usage, sound = with_faults(cluster, arguments.seed, STEPS - (250 if is_pooled else 100))
        if is_pooled:
            down_to_one(cluster, arguments.seed, sound)
        cluster.server.join(300)
        chaotic = json.loads((cluster.folder / "out/summary.json").read_text())
        longest = max(b["seconds"] - a["seconds"] for a, b in pairwise(cluster.metrics()))
        fewest = min(record["replies"] for record in cluster.metrics())
    with LocalRun(job | {"transport": "inprocess"}) as run:
        quiet = run.summary()
    early, late = usage[len(usage) // 4 : len(usage) // 2], usage[-len(usage) // 4 :]
    table = Table("what", "measured")
    table.row("faults", table.against(len(usage), 50, at_least=True, digits=0))
    table.row("rounds", table.against(chaotic["steps"], STEPS, at_least=True, digits=0))
    table.row("longest round, in deadlines", table.against(longest / DEADLINE, None))
    table.row("fewest workers in a round", table.against(fewest, 1 if is_pooled else None, digits=0))
    accuracies = f"{chaotic['accuracy']:.1%} against {quiet['accuracy']:.1%}"
    table.row(
        f"accuracy lost, points ({accuracies})", table.against(100 * (quiet["accuracy"] - chaotic["accuracy"]), 2)
    )
    if is_pooled:
        is_same = chaotic["model_sha256"] == quiet["model_sha256"]
        table.missed += not is_same
        table.row("the quiet run's model_sha256", "yes" if is_same else "no: MISSED")
        banned = sum(worker["banned"] is not None for worker in chaotic["workers"])
        table.row("workers banned", table.against(banned, 0, digits=0))
    for index, name in enumerate(("memory", "open files")):
        growth = max(each[index] for each in late) / max(each[index] for each in early)
        table.row(f"the server's {name}: peak of the last quarter / of the second", table.against(growth, 1.05))
    slowdown = dead_against_alive(job)  # where shards are pooled, the others do the dead workers' tasks too
    table.row("a round with 3 workers dead / with all alive", table.against(slowdown, 2 if is_pooled else 1))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
