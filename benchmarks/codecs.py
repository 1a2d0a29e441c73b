"""What the codecs cost: in reads of a row (`speed`), and in accuracy against whole rows (`accuracy`)."""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.defences import SHORT, STANDARD
from benchmarks.rules import in_reads
from benchmarks.table import Table
from quorumsgd.bench.grid import CASE
from quorumsgd.bench.run import Bench
from quorumsgd.record.json_lines import read_lines
from quorumsgd.registry import CODECS

LENGTH = 11_000_000
MOST_READS = {"int4": (4, 4), "sign": (5, 5), "top_k": (25, None)}  # to encode, and to decode
NAMES, ATTACKS, SEEDS = ("int8", "int4", "sign", "top_k"), ("none", "sign_flip", "spread"), range(1, 6)


def reads(name: str) -> list[float]:
    codec, (row, estimate, out) = CODECS.find(name, "compress").factory(), torch.randn(3, LENGTH)
    code = codec.encode(row, estimate)
    calls = {
        ("quorumsgd", "encode"): lambda: codec.encode(row, estimate),
        ("quorumsgd", "decode"): lambda: codec.decode(code, estimate, out),
    }
    return list(in_reads(row.view(1000, -1), calls, turns=4)[0].values())


def speed() -> int:
    torch.set_num_threads(1)  # as a worker has by default
    table = Table("codec", "encoding, reads", "decoding, reads")
    for name in NAMES:
        targets = MOST_READS.get(name, (None, None))
        table.row(name, *(table.against(*pair, digits=1) for pair in zip(reads(name), targets, strict=True)))
    return table.missed


def accuracy(out: Path) -> int:
    axes = {CASE: {SHORT: STANDARD.axes[CASE][SHORT]}}
    for key, values in {"compress": ("none", *NAMES), "attack": ATTACKS, "seed": SEEDS}.items():
        axes[key] = {str(value): value for value in values}
    scores, traffic = defaultdict(list), {}
    for cell in Bench(replace(STANDARD, base={**STANDARD.base, "rule": "scaled_caf"}, axes=axes), out).run().cells:
        scores[cell.point["compress"], cell.point["attack"]].append(100 * cell.outcome(out).summary["accuracy"])
        if cell.point["attack"] == "none":
            records = read_lines(out / cell.folder / "metrics.jsonl")
            traffic[cell.point["compress"]] = [
                sum(each[way] for each in records) for way in ("bytes_sent", "bytes_received")
            ]
    means = {key: statistics.fmean(values) for key, values in scores.items()}
    table = Table("codec", "times fewer bytes to workers", "from workers", *ATTACKS)
    for name in ("none", *NAMES):
        is_bound = name == "int4"
        fewer = [whole / own for whole, own in zip(traffic["none"], traffic[name], strict=True)]
        least = {attack: round(means["none", attack] - 1, 1) if is_bound else None for attack in ATTACKS}
        table.row(
            name,
            *(table.against(each, 7 if is_bound else None, at_least=True, digits=1) for each in fewer),
            *(table.against(means[name, attack], least[attack], at_least=True, digits=1) for attack in ATTACKS),
        )
    return table.missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "accuracy"])
    parser.add_argument("--out", type=Path, default=Path("runs/codecs"))
    arguments = parser.parse_args()
    return speed() if arguments.measure == "speed" else accuracy(arguments.out.absolute())


if __name__ == "__main__":
    raise SystemExit(main())
