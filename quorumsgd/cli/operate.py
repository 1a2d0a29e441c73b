"""`status`, `evict` and `admit`. They work through the run's folder alone, and start without torch."""

import json
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, RunError, reading
from quorumsgd.record.bans import BANS, read_bans
from quorumsgd.record.evictions import read_evictions, remove_eviction, write_eviction
from quorumsgd.record.json_lines import METRICS, read_lines
from quorumsgd.record.layout import CONFIG, SUMMARY, refuse_a_shards_folder, results_folder, server_folders
from quorumsgd.record.lock import is_locked
from quorumsgd.record.sites import choice_text, read_sites, site_text
from quorumsgd.record.status import STATUS, read_status


def status_command(arguments: Namespace) -> None:
    folders, config = _open(arguments.out)
    status = _status_in(next(filter(_is_running, folders), results_folder(arguments.out)), config)
    if arguments.json:
        print(json.dumps(status, indent=2))
        return
    waiting = f", and waits: {status['waiting']}" if status["waiting"] else ""
    print(f"{status['status']}, at step {status['step']} of {status['steps']}{waiting}")
    for worker in status["workers"]:
        print("; ".join(filter(None, [f"worker {worker['rank']}: {worker['state']}", site_text(worker)])))
    if status.get("chosen"):
        print(choice_text(status))


def evict_command(arguments: Namespace) -> None:
    folders, config = _open(arguments.out)
    rank = _checked_rank(arguments.rank, config.workers)
    shut_out = read_bans(folders[0], config.workers, config.f).keys() | read_evictions(folders[0], config.workers)
    if set(range(config.workers)) - shut_out == {rank}:
        raise InputError(
            f"worker {rank} is the last that is not evicted or banned. Admit another first, or stop the job."
        )
    _apply(write_eviction, folders, rank)
    print(f"worker {rank} is evicted {_when(folders, config)}.")


def admit_command(arguments: Namespace) -> None:
    folders, config = _open(arguments.out)
    rank = _checked_rank(arguments.rank, config.workers)
    for folder in folders:
        if rank in read_bans(folder, config.workers, config.f):
            raise InputError(
                f"an audit has banned worker {rank}. Stop the job, delete it from {folder / BANS}, and resume."
            )
    if any(rank in read_evictions(folder, config.workers) for folder in folders):
        _apply(remove_eviction, folders, rank)
        print(f"worker {rank} is admitted {_when(folders, config)}.")
    else:
        print(f"worker {rank} is not evicted.")


def _open(out: Path) -> tuple[list[Path], Config]:
    """Return the folders of the servers that write here."""
    try:
        folders = server_folders(out)
    except OSError as error:
        raise InputError(f"cannot read {out}: {error.strerror}. Run this as the job's user.") from None
    if not folders:
        refuse_a_shards_folder(out)
        raise InputError(f"{out} holds no run. Name a server's --out folder, on a host where that server writes to it.")
    return folders, load_config(folders[0] / CONFIG)


def _is_running(folder: Path) -> bool:
    locked = is_locked(folder)
    return (folder / STATUS).exists() if locked is None else locked


def _status_in(folder: Path, config: Config) -> dict[str, Any]:
    running, summary = _is_running(folder), folder / SUMMARY
    live = read_status(folder) if running else None
    if live:
        step, states, waiting = live
    else:
        step = max((record["step"] for record in read_lines(folder / METRICS)), default=0)
        states, waiting = ["absent" if running else "ended"] * config.workers, None
    status = "running" if running else "stopped"
    if summary.exists():
        with reading(summary, "Resume the run, which writes it again."):
            status = json.loads(summary.read_bytes())["status"]
    shut_out = dict.fromkeys(read_evictions(folder, config.workers), "evicted")
    shut_out |= dict.fromkeys(read_bans(folder, config.workers, config.f), "banned")
    workers = [{"rank": rank, "state": shut_out.get(rank, state)} for rank, state in enumerate(states)]
    scored = read_sites(folder)
    for worker, site in zip(workers, scored.get("sites", ()), strict=False):
        worker |= site
    vote = {name: fact for name, fact in scored.items() if name not in ("format", "step", "sites")}
    return {"status": status, "step": step, "steps": config.steps, "waiting": waiting, "workers": workers, **vote}


def _checked_rank(rank: int, workers: int) -> int:
    if not 0 <= rank < workers:
        raise InputError(f"the rank is {rank}, but workers is {workers}. Give one from 0 to {workers - 1}.")
    return rank


def _apply(change: Callable[[Path, int], None], folders: list[Path], rank: int) -> None:
    for folder in folders:
        try:
            change(folder, rank)
        except (OSError, RunError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it refuses a new file"
            raise InputError(f"cannot write to {folder}: {reason}. Run this as a user who may.") from None


def _when(folders: list[Path], config: Config) -> str:
    when = "from the next round on" if any(map(_is_running, folders)) else "once the job in this folder is resumed"
    if len(folders) < config.servers:
        return f"{when}, by {len(folders)} of {config.servers} servers. Run this on the other servers' hosts too"
    return when
