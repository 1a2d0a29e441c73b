"""Which attacks the suspicion score reveals, on Fashion-MNIST with IID data, 15 workers and 3 attackers."""

from benchmarks.local_run import example
from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.registry import ATTACKS

SIMULATED = {"transport": "inprocess", "batched": True, "eval_every": 0, "checkpoint_every": 0}


def main() -> None:
    table = Table("attack, against median", "lowest attacker", "highest honest worker")
    for entry in ATTACKS.entries():
        if entry.factory.kind != "wire" or entry.name == "stale":
            job = example("fashion_mnist", attack=entry.name, **SIMULATED)
            scores = [worker["suspicion"] for worker in run(job)["workers"]]
            table.row(entry.name, f"{min(scores[:3]):.2f}", f"{max(scores[3:]):.2f}")


if __name__ == "__main__":
    main()
