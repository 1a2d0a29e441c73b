"""The scores that runs have: what each is called, and whether higher or lower is better."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quorumsgd.attacks.campaign import AFTERMATH
from quorumsgd.errors import InputError, printable, shown
from quorumsgd.record.summary import SUCCESS, on_validation
from quorumsgd.registry import METRICS

HIGHER, LOWER = 1, -1
DIRECTIONS = {"max": HIGHER, "min": LOWER}  # as in `--score NAME:max`
VALIDATION = "validation_"


@dataclass(frozen=True)
class Score:
    """What runs are compared by."""

    name: str
    label: str
    factor: float = 1
    digits: str = ".3g"
    sign: int = LOWER  # 0 if it is not known which is better
    floor: float | None = None  # below which no scale need reach

    @property
    def is_percent(self) -> bool:
        return self.factor == 100


ACCURACY = Score("accuracy", "test accuracy, %", 100, ".1f", HIGHER)
DEFAULTS = (ACCURACY, Score("frechet", "Fréchet distance", digits=".1f"), Score("test_loss", "test loss"))
SUCCESS_RATE = Score(SUCCESS, "attack success, %", 100, ".1f")
SUCCESS_AT_STOP = replace(SUCCESS_RATE, name="attack_success_at_stop")
SUCCESS_LATER = Score("attack_success_later", f"success {AFTERMATH} steps later, %", 100, ".1f")
TRAINING_LOSS = Score("loss", "training loss")
_KNOWN = {score.name: score for score in (*DEFAULTS, SUCCESS_RATE, TRAINING_LOSS)}
_NO_SCORES = {"format", "steps", "seconds", "lowest_f", "steps_below_f", "round_f", "steps_over_f", "audits"}
_NO_SCORES |= {"undone_steps", "epsilon", "delta", "released_models", "plain_ended_at", "positive_class"}


def score_names(summary: Mapping[str, Any]) -> list[str]:
    """Return the scores that a run has a value for. Where there is `initial`, it tells them from a method's notes."""
    numbers = [name for name, value in summary.items() if type(value) in (int, float) and name not in _NO_SCORES]
    initial = summary.get("initial")
    return [name for name in numbers if not initial or name in initial or tested_name(name) in _KNOWN]


def tested_name(name: str) -> str:
    """Return what a score of the validation split is called on the test set."""
    return "test_loss" if name == on_validation("test_loss") else name.removeprefix(VALIDATION)


def score_named(name: str, own_signs: Mapping[str, int]) -> Score:
    """`own_signs` has the direction of each of the user's own metrics, since a report runs no code of theirs."""
    tested = tested_name(name)
    if tested != name:
        on_test = score_named(tested, own_signs)
        return replace(on_test, name=name, label=f"validation {on_test.label.removeprefix('test ')}")
    if name in _KNOWN:
        return _KNOWN[name]
    built_in = {entry.name: entry for entry in METRICS.entries() if entry.built_in}.get(name)
    if built_in is None:
        return Score(name, f"test {name}", sign=own_signs.get(name, 0))
    if built_in.traits.get("lower_is_better"):
        return Score(name, f"test {name}", sign=own_signs.get(name, LOWER))
    return Score(name, f"test {name}", digits=".3f", sign=own_signs.get(name, HIGHER), floor=-1)


def default_score(names: Iterable[str]) -> Score:
    """Return the first of the usual scores that is there, on the test set or else on the validation split."""
    usual = [score.name for score in DEFAULTS]
    present = set(names)
    found = (name for name in (*usual, *map(on_validation, usual)) if name in present)
    return score_named(next(found, ACCURACY.name), {})


def asked_score(asked: str, names: Iterable[str], own_signs: Mapping[str, int]) -> Score:
    """Read the value of `--score`: one of the names, perhaps with `:max` or `:min` after it."""
    present = sorted(names)
    name, _, direction = asked.strip().rpartition(":")
    if direction not in DIRECTIONS or not name:
        name, direction = asked.strip(), ""
    if name not in present and name.lower() in present:
        name = name.lower()
    if not present:
        raise InputError(f"--score is {shown(asked)}, but no cell has a score yet. Run the grid, or leave it out.")
    if name not in present:
        listed = printable(", ".join(present), 2000)
        raise InputError(f"--score is {shown(asked)}, but no cell has that score.\nChoose from: {listed}.")
    score = score_named(name, own_signs)
    if not direction and not score.sign:
        raise InputError(
            f"the grid does not record whether a higher or a lower {name} is better.\n"
            f"Give --score {name}:max or --score {name}:min."
        )
    return replace(score, sign=DIRECTIONS.get(direction, score.sign))
