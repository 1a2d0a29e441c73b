"""Each method's example three times: under the default defence without and with its attack, and under the average."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.config.load import load_config

EXAMPLES = Path(__file__).parents[1] / "examples/methods"
VARIANTS = {"clean": ["attack=none"], "defended": [], "undefended": ["rule=average"]}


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
    table = Table("example", "default, no attack", "default, attacked", "the same model", "average, attacked")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            clean, defended, undefended = [
                run(
                    load_config(EXAMPLES / f"{name}.yaml", ["transport=inprocess", *changes]),
                    Path(arguments.out or scratch, f"{name}-{variant}"),
                )
                for variant, changes in VARIANTS.items()
            ]
            is_same = defended["model_sha256"] == clean["model_sha256"]
            table.row(name, score(clean), score(defended), "yes" if is_same else "no", score(undefended))
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
