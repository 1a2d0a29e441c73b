"""`sites.json`: each site's latest scores, and where a vote stands. `status` and the report read it."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
SITES = "sites.json"
FAR_WORSE = 2  # times the run's loss
_BALLOTS = {"veto": "vetoes the plain model", "gain": "gains from the plain model"}


def write_sites(folder: Path, facts: Mapping[str, Any], sites: Sequence[Mapping[str, Any]]) -> None:
    write_text(folder / SITES, strict_json({"format": FORMAT, **facts, "sites": sites}) + "\n")


def remove_sites(folder: Path) -> None:
    (folder / SITES).unlink(missing_ok=True)


def read_sites(folder: Path) -> dict[str, Any]:
    """It is empty if the sites have scored nothing."""
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / SITES).read_bytes()))
    return {}


def choice_text(facts: Mapping[str, Any]) -> str:
    """Say which model a vote has chosen, if there is a vote."""
    return f"the {facts['chosen']} model is chosen, since {facts['chosen_since']}" if facts.get("chosen") else ""


def site_text(site: Mapping[str, Any]) -> str:
    """Word one site's scores of the chosen model, and its ballot."""
    scores = (site.get("scores") or {}).items()
    parts = [f"{name} {score:.1%}" if name.endswith("accuracy") else f"{name} {score:.4g}" for name, score in scores]
    return ", ".join(filter(None, [*parts, _BALLOTS.get(site.get("ballot") or "")]))


def worst_site_text(summary: Mapping[str, Any]) -> str:
    """A mean over the sites can hide one that the model fails."""
    for name in ("test_loss", "validation_loss"):
        losses = {each["rank"]: each["scores"][name] for each in summary["workers"] if name in (each["scores"] or ())}
        if len(losses) > 1:
            worst = max(losses, key=losses.__getitem__)
            highest, lowest = losses[worst], min(losses.values())
            spread = f"site {worst} has the highest {name}, {highest:.4g}, and the lowest is {lowest:.4g}"
            is_hidden = highest > FAR_WORSE * (summary.get(name) or math.inf) > 0
            return spread + f". The model serves site {worst} far worse than the run's score shows" * is_hidden
    return ""
