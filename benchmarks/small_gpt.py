"""A small GPT on the bytes of Debian's `fortunes`: `diloco` with `int4` under attack, against clean, dense `sgd`.

`loss` trains both on equally many tokens, and also `diloco` with no attack, with and without state on its workers.
`links` times the two behind 100 Mbit/s, in network namespaces, as root.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.table import Table
from quorumsgd import run
from tests.commands import Commands, metrics, until
from tests.hosts import address, network
from tests.runs.jobs import start_server, start_workers

TEXTS = Path("/usr/share/games/fortunes")
LENGTH, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
WORKERS, BATCHES, LOCAL_STEPS, SET_LOSS = 8, 1200, 16, 2.4
JOB = {"model": f"{__file__}:Gpt", "data": f"{__file__}:fortunes", "workers": WORKERS, "batch": 4, "device": "cpu"}
JOB |= {"worker_momentum": 0, "checkpoint_every": 0, "eval_every": 0, "schedule": "cosine"}
# Each one's optimizers are the best of several on `validation: 0.02`, with seed 11.
DENSE = JOB | {"rule": "average", "steps": BATCHES, "optimizer": {"name": "adamw", "lr": 5e-3, "betas": [0.9, 0.99]}}
SPARING = JOB | {
    "f": 2,
    "attack": "sign_flip",
    "compress": "int4",
    "steps": BATCHES // LOCAL_STEPS,
    "method": {
        "name": "diloco",
        "local_steps": LOCAL_STEPS,
        "inner": {"name": "adamw", "lr": 2e-3, "betas": [0.5, 0.99]},
    },
    "optimizer": {"lr": 1.4, "momentum": 0.6},
}
CLEAN = SPARING | {"f": 0, "attack": "none"}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.attend, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        heads = self.attend(self.norm(states)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        states = states + self.mix(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(self.tokens(tokens) + self.places).transpose(1, 2)


def fortunes() -> tuple[TensorDataset, TensorDataset]:
    """Every hundredth block is held out."""
    text = bytearray(b"".join(path.read_bytes() for path in sorted(TEXTS.iterdir()) if not path.suffix))
    blocks = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, LENGTH + 1, LENGTH + 1)
    is_held_out = torch.arange(len(blocks)) % 100 == 0
    train, test = (TensorDataset(part[:, :-1], part[:, 1:]) for part in (blocks[~is_held_out], blocks[is_held_out]))
    return train, test


class Trained(NamedTuple):
    loss: float  # held out
    nbytes: int  # that have travelled in the steps that stand
    sha256: str
    audits: int
    undone_steps: int


def trained(job: dict[str, Any]) -> Trained:
    with tempfile.TemporaryDirectory() as out:
        summary = run(job | {"transport": "inprocess"}, out)
        nbytes = sum(record["bytes_sent"] + record["bytes_received"] for record in metrics(Path(out)))
    return Trained(summary["test_loss"], nbytes, summary["model_sha256"], summary["audits"], summary["undone_steps"])


def loss() -> int:
    headings = "held-out loss", "over `average`'s", "MB", "times fewer", "audits", "undone steps", "model"
    table = Table("run", *headings)
    dense, stateful, clean = trained(DENSE), trained(CLEAN | {"rule": "average"}), trained(CLEAN)

    def add_row(name: str, each: Trained, most_loss: float | None = None, least_saving: float | None = None) -> None:
        over = table.against(each.loss / stateful.loss, most_loss, digits=3)
        saving = table.against(dense.nbytes / each.nbytes, least_saving, at_least=True, digits=0)
        megabytes = f"{each.nbytes / 1e6:,.0f}"
        table.row(name, f"{each.loss:.3f}", over, megabytes, saving, each.audits, each.undone_steps, each.sha256[:12])

    add_row("`sgd`, `average`, no attack", dense)
    add_row("`diloco`, `average`, no attack", stateful)
    add_row("`diloco`, no attack", clean, 1.015, 100)
    for attack in ("sign_flip", "spread"):
        attacked = trained(SPARING | {"attack": attack})
        add_row(f"`diloco`, `{attack}`", attacked, 1.015, 100)
        if attacked.sha256 != clean.sha256:
            print(f"MISSED: the model under {attack} is not that of the run with no attack")
            table.missed += 1
    return table.missed


def seconds_to_the_set_loss(job: dict[str, Any], hosts: list[str]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        commands, out = Commands(Path(folder)), Path(folder, "out")
        try:
            commands.config(**job, transport="grpc", keys="keys", cluster={"master": f"{address(0)}:29500"})
            commands.start("keys", "job.yaml").succeeds()
            for rank in range(WORKERS):
                start_workers(commands, [rank], namespace=hosts[1 + rank])
            server = start_server(commands, namespace=hosts[0])

            def reached() -> list[dict[str, Any]]:
                return [record for record in metrics(out) if (record.get("test_loss") or SET_LOSS) < SET_LOSS]

            until(lambda: reached() or not server.running, 3600)
            if not reached():
                raise SystemExit(server.output)
            return reached()[0]["seconds"] - metrics(out)[0]["seconds"], reached()[0]["step"]
        finally:
            commands.close()


def links() -> int:
    """The clock starts after the first round, by which all processes have started."""
    with network(1 + WORKERS) as hosts:
        switch = hosts[0].rpartition("-")[0] + "-switch"
        for index, host in enumerate(hosts):
            for namespace, device in ((host, "eth0"), (switch, f"to{index}")):
                shaping = ["root", "tbf", "rate", "100mbit", "burst", "64kb", "latency", "400ms"]
                subprocess.run(["tc", "-n", namespace, "qdisc", "add", "dev", device, *shaping], check=True)
        dense, steps = seconds_to_the_set_loss(DENSE | {"eval_every": 8}, hosts)
        sparing, rounds = seconds_to_the_set_loss(SPARING | {"eval_every": 1}, hosts)
    table = Table("run", "rounds", f"seconds to a held-out loss of {SET_LOSS}", "times sooner")
    table.row("`sgd`, no attack", steps, f"{dense:.1f}", "")
    table.row("`diloco`, `int4`, `sign_flip`", rounds, f"{sparing:.1f}", table.against(dense / sparing, 5, True, 1))
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["loss", "links"])
    measure = loss if parser.parse_args().measure == "loss" else links
    if not TEXTS.is_dir():
        parser.error("install Debian's package fortunes")
    return measure()


if __name__ == "__main__":
    raise SystemExit(main())
