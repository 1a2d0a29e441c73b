"""Fashion-MNIST accuracy with 15 worker processes over RPC, of which 3 attack."""

from benchmarks.local_run import LocalRun, example
from benchmarks.table import Table

CASES = [  # rule, attack, and the accuracy in percent that it must reach or, for the attacked average, stay under
    ("average", "none", 82),
    ("average", "reverse", 20),
    ("median", "reverse", 78),
    ("krum", "reverse", 78),
    ("flag", "reverse", 78),
    ("arc+caf", "reverse", 78),
]


def main() -> int:
    table = Table("rule", "attack", "test accuracy, %", "steps")
    for rule, attack, target in CASES:
        with LocalRun(example("fashion_mnist", rule=rule, attack=attack)) as run:
            summary = run.summary()
        accuracy = table.against(100 * summary["accuracy"], target, at_least=target > 50, digits=1)
        table.row(rule, attack, accuracy, f"{summary['steps']}, {summary['status']}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
