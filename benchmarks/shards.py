"""Shards against one server and against plain DDP, with each process behind its own slow link. It needs root.

The links are so slow that the cores are mostly idle. `memory` measures a lone server's peak, on loopback.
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
from typing import Any

from benchmarks.local_run import ENDLESS, LocalRun
from benchmarks.table import Table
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


def our_round(transport: str, workers: int, shards: int, rounds: int = ROUNDS, **keys: Any) -> float:
    """Return the mean seconds of a step."""
    with shaped_hosts(shards + workers) as (hosts, commands):
        cluster = {"master": f"{address(0)}:29500"}
        job = JOB | {"workers": workers, "shards": shards, "transport": transport, "isolate": False} | keys
        commands.config(**job, cluster=cluster, keys="keys")
        commands.start("keys", "job.yaml").succeeds()
        servers = [
            commands.start("server", "job.yaml", "--rank", rank, "--out", "out", namespace=hosts[rank])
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


def peak_bytes(transport: str, workers: int) -> int:
    """Of a whole short run, so with the steps at its start and end in which every update is audited."""
    model = {"name": "mlp", "hidden": LARGE_HIDDEN}
    job = JOB | {"workers": workers, "transport": transport, "model": model, "batch": 2, "steps": 14}
    with LocalRun(job | {"optimizer": {"lr": 1e-3}}) as run:
        run.reach(13)
        status = Path(f"/proc/{run.process('server', 0).pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def memory(table: Table, transport: str) -> None:
    few, many = (peak_bytes(transport, workers) for workers in (5, 30))
    peaks = f"{many / 1e6:,.0f} MB and {few / 1e6:,.0f} MB"
    table.row(f"a lone server's peak memory: 30 workers / 5 ({peaks})", table.against(many / few, 1.3))


PARTS = {"server": against_one_server, "ddp": against_ddp, "memory": memory}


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
