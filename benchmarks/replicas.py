"""Fashion-MNIST with 4 servers of which 1 attacks, and 9 workers of which 2 attack, against one server."""

from benchmarks.local_run import LocalRun, example
from benchmarks.table import Table

CLEAN = example("fashion_mnist", workers=9, f=0, rule="average", attack="none", eval_every=25)
ONE = CLEAN | {"f": 2, "rule": "arc+caf", "attack": "reverse"}
FOUR = ONE | {"servers": 4, "f_servers": 1, "server_attack": "reverse"}
GOAL = 0.78
CASES = {
    "1 server, no attack, average": CLEAN,
    "1 server, 2 attackers": ONE,
    "4 servers with 1 liar, 2 attackers": FOUR,
    "the same, with an honest server killed at step 100": FOUR,
}


def main() -> int:
    table = Table("run", "accuracy, %", "steps a second", f"seconds to {GOAL:.0%}", "time / one server's", "same model")
    summaries = []
    for name, config in CASES.items():
        with LocalRun(config) as run:
            if "killed" in name:
                run.reach(100)
                run.process("server", 1).kill()
            summaries.append(summary := run.summary())
            to_goal = next(record["seconds"] for record in run.metrics() if record.get("accuracy", 0) >= GOAL)
        floor = None if config is CLEAN else round(100 * summaries[0]["accuracy"] - 3, 1)
        compared = ["", ""]
        if config is FOUR:
            alone = summaries[1]
            compared = [
                f"{summary['seconds'] / alone['seconds']:.1f}",
                summary["model_sha256"] == alone["model_sha256"],
            ]
        accuracy = table.against(100 * summary["accuracy"], floor, at_least=True, digits=1)
        table.row(name, accuracy, f"{summary['steps'] / summary['seconds']:.0f}", f"{to_goal:.1f}", *compared)
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
