"""The default rule's time in reads of the matrix, with its state carried from call to call as in a run."""

from benchmarks.rules import best_seconds, matrix
from benchmarks.table import Table
from quorumsgd.aggregators.base import Context
from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.plugin import Plugin


def reads(n: int, f: int) -> float:
    x, chain, state = matrix(n, 1_000_000, f), Chain.build([Plugin("auto")], f), {}
    for step in range(25):
        state = chain(x.roll(step, dims=1), f, Context(state=state)).state
    calls = {("read", 0): lambda: x.sum(0), ("read", 1): lambda: x.sum(1), ("read", 2): x.sum}
    seconds = best_seconds(calls | {("quorumsgd", "auto"): lambda: chain(x, f, Context(state=state))}, "cpu", turns=12)
    return seconds.pop(("quorumsgd", "auto")) / min(seconds.values())


def main() -> int:
    table = Table("n", "reads")
    for n, target in ((15, 10), (60, None)):
        table.row(n, table.against(reads(n, n // 5), target, digits=1))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
