"""The time of `scaled_caf`, which is the default of `aggregate`, in reads of the matrix."""

from benchmarks.rules import in_reads, matrix
from benchmarks.table import Table
from quorumsgd import aggregate


def reads(n: int, f: int) -> float:
    x = matrix(n, 1_000_000, f)
    measured, _ = in_reads(x, {("quorumsgd", "auto"): lambda: aggregate(x, "auto", f)}, turns=12)
    return measured["quorumsgd", "auto"]


def main() -> int:
    table = Table("n", "reads")
    for n, target in ((15, 10), (60, None)):
        table.row(n, table.against(reads(n, n // 5), target, digits=1))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
