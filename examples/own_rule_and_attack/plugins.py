"""A rule and an attack of your own. job.yaml names them by file; `python plugins.py` uses the registered names."""

from torch import Tensor

import quorumsgd


@quorumsgd.register_rule("near_median", min_rows=lambda f: 2 * f + 1)
def near_median(rows: Tensor, f: int) -> Tensor:
    """Average the n - f rows that lie nearest to the coordinate-wise median."""
    distances = (rows - rows.median(dim=0).values).norm(dim=1)
    return rows[distances.argsort()[: len(rows) - f]].mean(dim=0)


@quorumsgd.register_attack("overshoot")
def overshoot(honest: Tensor, strength: float = 5.0) -> Tensor:
    """Send a long step against the honest mean."""
    return -strength * honest.mean(dim=0)


if __name__ == "__main__":
    summary = quorumsgd.run(
        {"f": 2, "steps": 100, "rule": "near_median", "attack": {"name": "overshoot", "strength": 8}}
    )
    print(f"accuracy {summary['accuracy']:.1%}, model {summary['model_sha256']}")
