"""Each method's example three times: clean, attacked under the average, and attacked under `reputation`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.config.load import load_config

EXAMPLES = Path(__file__).parents[1] / "examples/methods"
VARIANTS = {"clean": ["rule=average", "attack=none"], "attacked": ["rule=average"], "defended": ["rule=reputation"]}


def score(summary: dict) -> str:
    text = (
        f"{100 * summary['accuracy']:.1f}%"
        if summary["accuracy"] is not None
        else f"{summary['frechet'] or float('nan'):.0f}"
    )
    return text + (", diverged" if summary["status"] == "diverged" else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(path.stem for path in EXAMPLES.glob("*.yaml")))
    parser.add_argument("--out", type=Path, help="keep the runs, with the GANs' sample grids, in this new folder")
    arguments = parser.parse_args()
    table = Table("example", "average, no attack", "average, attacked", "reputation, attacked", "seconds for that")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            summaries = [
                run(
                    load_config(EXAMPLES / f"{name}.yaml", ["transport=inprocess", *changes]),
                    Path(arguments.out or scratch, f"{name}-{variant}"),
                )
                for variant, changes in VARIANTS.items()
            ]
            table.row(name, *map(score, summaries), f"{summaries[-1]['seconds']:.0f}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
