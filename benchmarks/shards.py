"""Shards against one server and against plain DDP, with each process behind its own slow link. It needs root.

The links are so slow that the cores are mostly idle. `memory` and `shard` measure a server's own costs, on loopback.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.local_run import ENDLESS, LocalRun
from benchmarks.table import Table
from quorumsgd.link.columns import stripes_of, width_of
from quorumsgd.plan import sharding
from tests.commands import Commands, metrics, until
from tests.hosts import address, network

MEGABITS = 8  # a second, each way
HIDDEN = [690, 690]  # 0.53 million parameters on the digits
LARGE_HIDDEN = [3280, 3280]  # 11 million
WARM_UP, ROUNDS = 2, 4  # the first steps audit everyone, and guess no model
JOB = {"f": 1, "model": {"name": "mlp", "hidden": HIDDEN}, "steps": ENDLESS, "eval_every": 0, "deadline": 300}


@contextmanager
def shaped_hosts(count: int) -> Iterator[tuple[list[str], Commands]]:
    shaping = ["root", "tbf", "rate", f"{MEGABITS}mbit", "burst", "8k", "latency", "2s"]
    with network(count) as hosts, tempfile.TemporaryDirectory() as folder, closing(Commands(Path(folder))) as commands:
        switch = hosts[0].rpartition("-")[0] + "-switch"
        for index, host in enumerate(hosts):
            for namespace, device in ((host, "eth0"), (switch, f"to{index}")):
                subprocess.run(["tc", "-n", namespace, "qdisc", "add", "dev", device, *shaping], check=True)
        yield hosts, commands


def as_for_a_large_model() -> None:
    """A lone server would send this small model whole, which is slower, and would flatter the shards."""
    sharding.LARGE_MODEL_BYTES = 0


def our_round(transport: str, workers: int, shards: int, rounds: int = ROUNDS, **keys: Any) -> float:
    """Return the mean seconds of a step."""
    with shaped_hosts(shards + workers) as (hosts, commands):
        cluster = {"master": f"{address(0)}:29500"}
        job = JOB | {"workers": workers, "shards": shards, "transport": transport, "isolate": False} | keys
        commands.config(**job, cluster=cluster, keys="keys")
        commands.start("keys", "job.yaml").succeeds()
        servers = [
            commands.start(
                "server",
                "job.yaml",
                "--rank",
                rank,
                "--out",
                "out",
                namespace=hosts[rank],
                prelude=as_for_a_large_model,
            )
            for rank in range(shards)
        ]
        for rank in range(workers):
            commands.start("worker", "job.yaml", "--rank", rank, "--no-copy", namespace=hosts[shards + rank])
        out = commands.folder / "out"
        until(lambda: time.sleep(1) or len(metrics(out)) >= WARM_UP + rounds or not servers[0].running, 3600)
        records = metrics(out)
        assert all(record["replies"] == workers for record in records) and servers[0].running, servers[0].output
        return float(records[WARM_UP + rounds - 1]["seconds"] - records[WARM_UP - 1]["seconds"]) / rounds


def train_with_ddp(rank: int, workers: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    import torch

    from quorumsgd.models.mlp import mlp

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=workers)
    model = torch.nn.parallel.DistributedDataParallel(mlp((64,), 10, HIDDEN))
    optimizer, ends = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(WARM_UP + ROUNDS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(torch.randn(32, 64)), torch.randint(10, (32,))).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    print(statistics.mean(end - start for start, end in pairwise(ends[WARM_UP - 1 :])), flush=True)
    torch.distributed.barrier()
    sys.exit(0)


def ddp_step(workers: int) -> float:
    with shaped_hosts(workers) as (hosts, commands):
        ranks = [
            commands.start("ddp", namespace=host, prelude=partial(train_with_ddp, rank, workers))
            for rank, host in enumerate(hosts)
        ]
        return float([each.succeeds(3600) for each in ranks][0].output.split()[-1])


def against_one_server(table: Table, transport: str) -> None:
    one, four = (our_round(transport, 15, shards) for shards in (1, 4))
    seconds = f"{one:.1f} s and {four:.1f} s"
    table.row(f"15 workers: one server / four shards ({seconds})", table.against(one / four, 3.3, at_least=True))


def against_ddp(table: Table, transport: str) -> None:
    ddp, plain = ddp_step(8), our_round(transport, 8, 8)
    table.row(f"8 workers: 8 shards / DDP ({plain:.2f} s and {ddp:.2f} s)", table.against(plain / ddp, 1.1))
    coded = our_round(transport, 8, 8, rounds=4 * ROUNDS, compress="int4")
    table.row(f"8 workers: DDP / 8 shards with int4 ({coded:.2f} s)", table.against(ddp / coded, 4, at_least=True))


class Cost(NamedTuple):
    peak_bytes: int
    cpu_seconds: float  # for each step


def costs(transport: str, workers: int, shards: int = 1, hidden: list[int] = LARGE_HIDDEN) -> list[Cost]:
    """Of each shard in a whole short run, so with the first and last steps, in which every update is audited."""
    job = JOB | {"workers": workers, "shards": shards, "transport": transport, "batch": 2, "steps": 14}
    with LocalRun(job | {"model": {"name": "mlp", "hidden": hidden}, "optimizer": {"lr": 1e-3}}) as run:
        run.reach(2)
        processes = [run.process("server", rank) for rank in range(shards)]
        first, before = len(run.metrics()), [sum(each.cpu_times()[:2]) for each in processes]
        run.reach(13)
        steps = max(1, len(run.metrics()) - first)
        return [
            Cost(peak_of(each.pid), (sum(each.cpu_times()[:2]) - seconds) / steps)
            for each, seconds in zip(processes, before, strict=True)
        ]


def peak_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def memory(table: Table, transport: str) -> None:
    few, many = (costs(transport, workers)[0].peak_bytes for workers in (5, 30))
    peaks = f"{many / 1e6:,.0f} MB and {few / 1e6:,.0f} MB"
    table.row(f"a lone server's peak memory: 30 workers / 5 ({peaks})", table.against(many / few, 1.3))


def each_shard(table: Table, transport: str) -> None:
    """The growth between two sizes of model leaves out what a process costs anyway."""
    sizes = [4 * (65 * width + (width + 1) * (width + 10)) for width in (LARGE_HIDDEN[0] // 2, LARGE_HIDDEN[0])]
    small, large = (costs(transport, 4, 4, [width // times for width in LARGE_HIDDEN]) for times in (2, 1))
    for rank in (0, 1):
        growth = (large[rank].peak_bytes - small[rank].peak_bytes) / (sizes[1] - sizes[0])
        table.row(f"4 workers, shard {rank} of 4: peak memory for each byte of the model", f"{growth:.1f}")
    share = width_of(stripes_of(sizes[1] // 4, 4, 4, True)[1]) * 4 / sizes[1]
    seconds = (large[1].cpu_seconds - small[1].cpu_seconds) / (4 * share * (sizes[1] - sizes[0]))
    table.row("shard 1: CPU seconds for each GB of updates that it takes in", f"{1e9 * seconds:.1f}")


PARTS = {"server": against_one_server, "ddp": against_ddp, "memory": memory, "shard": each_shard}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--transport", choices=("rpc", "grpc"), default="rpc")
    arguments = parser.parse_args()
    table = Table(f"verified steps over {arguments.transport}, at {MEGABITS} Mbit/s", "measured")
    for part in arguments.parts or PARTS:
        PARTS[part](table, arguments.transport)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
