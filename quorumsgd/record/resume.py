"""Which checkpoint a run goes on from."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from quorumsgd.record.bans import Ban
from quorumsgd.record.checkpoint import Checkpoint

log = logging.getLogger("quorumsgd")


class Start(NamedTuple):
    """Where one server writes, and what it resumes from."""

    folder: Path
    checkpoints: list[Checkpoint]  # it starts from the first, and may go back to a later one for other servers' sake
    bans: Mapping[int, Ban]

    @property
    def step(self) -> int:
        return max((checkpoint.step for checkpoint in self.checkpoints), default=0)


def usable_checkpoints(saved: Mapping[int, list[Checkpoint]], copies: int, faulty: int) -> dict[int, list[Checkpoint]]:
    """Keep each server's checkpoints up to the newest step that enough of them have saved, and saved completely.

    A server that lacks that step will catch up from the others.
    """
    every = [checkpoint for checkpoints in saved.values() for checkpoint in checkpoints]
    holders, complete = Counter(each.step for each in every), Counter(each.step for each in every if each.is_complete)
    common = [step for step, count in holders.items() if count >= min(len(saved), copies)]
    newest = max(common, default=0)
    chosen = max((step for step in common if complete[step] >= min(len(saved), faulty + 1)), default=newest)
    if chosen < newest:
        log.warning(
            f"the checkpoint of step {newest} lacks the state of some workers, so the run goes on from the complete "
            f"one of step {chosen}."
        )
    elif chosen and not complete[chosen]:
        log.warning(f"no checkpoint is complete. The workers whose state step {chosen} lacks start afresh.")
    return {rank: [each for each in checkpoints if each.step <= chosen] for rank, checkpoints in saved.items()}
