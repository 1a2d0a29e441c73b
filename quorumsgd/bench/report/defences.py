"""What a report calls the defence that `rule: auto` stood for."""

import re

from quorumsgd.bench.record import VERIFIED, VOTED

NO_DEFENCE = "none"  # a summary's `defence`
NAMES = {VERIFIED: "verified mean", VOTED: "vote", NO_DEFENCE: "no defence"}
_AUTO = re.compile(r"auto(\(.*\))?", re.IGNORECASE | re.DOTALL)  # with any options


def name_of_defence(word: str, resolved: str, defence: str | None) -> str | None:
    """Return what ran for the grid's `word`, or None if the word says that already, or the cell cannot run.

    `resolved` is the rule that `grid.json` lists, and `defence` is the summary's, which 0.1.0 did not write. A rule
    gets "(auto)", so that it stays apart from the same rule where the grid names it.
    """
    auto = _AUTO.fullmatch(word)
    if not auto:
        return NAMES[word] if word == resolved and word in (VERIFIED, VOTED) else None
    for known in (defence, resolved, NO_DEFENCE if resolved == "average" else None):
        if known in NAMES:
            return NAMES[known]
    return f"{resolved}{auto[1] or ''} (auto)" if resolved and resolved != word else None
