"""The files that a finished run leaves: `model.safetensors` and `summary.json`."""

import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quorumsgd.errors import reading
from quorumsgd.record.layout import MODEL, SUMMARY
from quorumsgd.record.migrations import upgraded_summary
from quorumsgd.record.model_file import write_model
from quorumsgd.system.files import strict_json, write_text
from quorumsgd.version import __version__

FORMAT = 1
SUCCESS = "attack_success_rate"
TWO_CLASS_SCORES = ("f1", "precision", "recall", "average_precision")
MOST_NAMED = 3  # workers in the closing line
_ABSENCES = {
    "missed": "missed {} step{}",
    "rejected": "had {} update{} rejected",
    "afresh": "restarted {} time{}",
    "cut_short": "cut {} round{} short",
}
SUSPECT = 0.5  # a worker whose suspicion is above this counts as detected


def write_results(
    folder: Path, model: torch.nn.Module, facts: dict[str, Any], workers: list[dict[str, Any]]
) -> dict[str, Any]:
    """Write the summary last: a folder that has one holds a finished run."""
    model_sha256 = write_model(model.state_dict(), folder / MODEL)
    versions = {"quorumsgd": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
    summary = {"format": FORMAT, **facts, "model_sha256": model_sha256, "versions": versions, "workers": workers}
    write_text(folder / SUMMARY, strict_json(summary, indent=2) + "\n")
    return read_summary(folder)


def on_validation(name: str) -> str:
    """Return what a test score is called when it is taken on the validation split."""
    return f"validation_{name.removeprefix('test_')}"


def lowered_f_text(summary: Mapping[str, Any]) -> str:
    """Say that the rule has run with less than the config's f, if it has. A cell that failed has an empty summary."""
    if not summary.get("steps_below_f"):
        return ""
    return f"f was lowered in {summary['steps_below_f']} of {summary['steps']} steps, as far as {summary['lowest_f']}"


def over_f_text(summary: Mapping[str, Any]) -> str:
    if not summary.get("steps_over_f"):
        return ""
    return f"{summary['steps_over_f']} of {summary['steps']} rounds drew more attackers than the rule's f"


def success_text(summary: Mapping[str, Any]) -> str:
    rate = summary.get(SUCCESS)
    return "" if rate is None else f"attack success {rate:.1%}"


def privacy_text(summary: Mapping[str, Any]) -> str:
    if "epsilon" not in summary:
        return ""
    if not summary["secret_noise"]:
        return "no privacy, since the noise follows from the seed"
    if summary["epsilon"] is None:
        return "no privacy, since there is no noise"
    return f"epsilon {summary['epsilon']:.3g} at delta {summary['delta']:g}"


def best_text(summary: Mapping[str, Any]) -> str:
    best = summary.get("best")
    if not best:
        return ""
    ending = ", so it stopped early" if summary["stopped_early"] else ""
    return f"best {best['score']} {best['value']:.4g} at step {best['step']}{ending}"


def positive_class_text(summary: Mapping[str, Any]) -> str:
    scores = [f"{name} {summary[name]:.4g}" for name in TWO_CLASS_SCORES if summary.get(name) is not None]
    if "positive_class" not in summary or not scores:
        return ""
    return f"{', '.join(scores)} (the positive class is {summary['positive_class']!r})"


def absences_text(summary: Mapping[str, Any]) -> str:
    """Say whose data has counted less than the others', and who has lost its state."""
    parts = []
    for name, wording in _ABSENCES.items():
        counts = {each["rank"]: each[name] for each in summary["workers"] if each[name]}
        if len(counts) > MOST_NAMED:
            parts.append(f"{len(counts)} workers {wording.format(f'up to {max(counts.values())}', 's')}")
        else:
            parts += [f"worker {rank} {wording.format(count, 's' * (count > 1))}" for rank, count in counts.items()]
    return ", ".join(parts)


def bans_text(summary: Mapping[str, Any]) -> str:
    """Name the workers that audits have banned, if there are any."""
    bans = [each for each in summary["workers"] if each["banned"] is not None]
    listed = ", ".join(f"worker {each['rank']} at step {each['banned']}" for each in bans)
    undone = f", and {summary['undone_steps']} steps were undone and made again" if summary["undone_steps"] else ""
    return f"audits banned {listed}{undone}" if bans else ""


def read_summary(folder: Path) -> dict[str, Any]:
    with reading(folder / SUMMARY, "Resume the run, which writes it again."):
        return upgraded_summary(json.loads((folder / SUMMARY).read_bytes()))
