"""A run's folder: claiming it for one run at a time."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from quorumsgd.config.load import config_yaml, load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.record.bans import BANS, read_bans
from quorumsgd.record.best import BEST
from quorumsgd.record.checkpoint import Checkpoint, remove_drafts, sound_checkpoints
from quorumsgd.record.json_lines import EVENTS, METRICS, SUSPICION, read_lines
from quorumsgd.record.layout import CARD, CARD_FILES, CONFIG, MODEL, SUMMARY, UNDO, server_folder
from quorumsgd.record.lock import locked
from quorumsgd.record.parts import PARTS
from quorumsgd.record.releases import RELEASES
from quorumsgd.record.resume import Start, usable_checkpoints
from quorumsgd.record.status import STATUS
from quorumsgd.system.files import write_text

log = logging.getLogger("quorumsgd")

PROCESSES = "processes.json"
RUN_FILES = (
    *(CONFIG, METRICS, EVENTS, SUSPICION, SUMMARY, MODEL, BEST, CARD, CARD_FILES),
    *("checkpoint", UNDO, PARTS, PROCESSES, BANS, RELEASES),
)

# Returns a folder's checkpoints as the job reads them, and raises an InputError if they are another job's.
CheckSameJob = Callable[[Path, list[Checkpoint]], list[Checkpoint]]


@contextmanager
def claim(
    out: Path, config: Config, ranks: Sequence[int], resume: bool, check_same_job: CheckSameJob
) -> Iterator[dict[int, Start]]:
    """Take the folders of these servers for as long as the context lasts. If it refuses, no file has changed."""
    folders = {rank: server_folder(out, rank) for rank in ranks}
    with ExitStack() as stack:
        for folder in folders.values():
            stack.enter_context(locked(folder, wait=2 if resume else 0))
            check_contents(folder, resume)
        starts = read_starts(folders, config, check_same_job if resume else None)
        for folder in folders.values():
            write_text(folder / CONFIG, config_yaml(config))
            for outdated in (SUMMARY, PROCESSES, STATUS):
                (folder / outdated).unlink(missing_ok=True)
        yield starts


def read_starts(folders: Mapping[int, Path], config: Config, check_same_job: CheckSameJob | None) -> dict[int, Start]:
    """Return what each server goes on from. Only a resume has a check."""
    saved = {rank: sound_checkpoints(folder / "checkpoint") for rank, folder in folders.items()}
    usable = usable_checkpoints(saved, config.copies_needed, config.f_servers)
    if check_same_job is not None:
        usable = {rank: check_same_job(folder, usable[rank]) for rank, folder in folders.items()}
        done = max((checkpoints[0].step for checkpoints in usable.values() if checkpoints), default=0)
        if not any(usable.values()):
            for folder in folders.values():
                _check_nothing_is_overwritten(folder)
        first = next(iter(folders.values()))
        log.info(f"resuming after step {done}." if done else f"{first} has no checkpoint, so the run starts at step 1.")
    bans = {rank: read_bans(folder, config.workers, config.f) for rank, folder in folders.items()}
    for folder in folders.values():
        remove_drafts(folder / "checkpoint")
    return {rank: Start(folder, usable[rank], bans[rank]) for rank, folder in folders.items()}


def _check_nothing_is_overwritten(folder: Path) -> None:
    """Without a checkpoint a resume starts at step 1. That is right only for a run that ended before its first."""
    if (folder / MODEL).exists() or (folder / SUMMARY).exists():
        holds = "a run that has ended"
    elif (folder / CONFIG).exists() and _has_passed_a_checkpoint(folder):
        holds = "a run that has saved checkpoints"
    else:
        return
    raise InputError(
        f"{folder} holds {holds}, but there is no checkpoint to go on from, and a new start would overwrite it.\n"
        f"Start a new run with another --out, or if {folder / 'checkpoint'} was removed, restore it."
    )


def _has_passed_a_checkpoint(folder: Path) -> bool:
    """A step's line is written only after the checkpoints before it. One of several servers may skip some."""
    config = load_config(folder / CONFIG)
    last = max((record["step"] for record in read_lines(folder / METRICS)), default=0)
    return config.servers == 1 and 0 < config.checkpoint_every < last


def check_contents(folder: Path, resume: bool) -> None:
    taken = [name for name in RUN_FILES if (folder / name).exists()]
    if taken and not resume:
        raise InputError(f"{folder} already holds a run ({taken[0]}). Choose another --out, or add --resume.")
    if taken and CONFIG not in taken and "checkpoint" not in taken:
        raise InputError(f"{folder} holds {taken[0]}, but no run that can be resumed. Choose another --out.")
