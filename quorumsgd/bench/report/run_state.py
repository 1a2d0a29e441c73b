"""What a run's folder holds at one moment. The job may be writing to it, so this only reads."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quorumsgd.bench.record import VERIFIED, VOTED, outcome_in
from quorumsgd.bench.report.defences import NO_DEFENCE
from quorumsgd.config.load import read_mapping
from quorumsgd.record.bans import Ban, read_bans
from quorumsgd.record.json_lines import EVENTS, METRICS, SUSPICION, read_lines
from quorumsgd.record.layout import CONFIG
from quorumsgd.record.lock import is_locked
from quorumsgd.record.sites import read_sites

Record = dict[str, Any]
GOING_BACK = ("undone", "shard_lost")  # the events after which steps are made again
PNG_END = b"IEND\xaeB`\x82"


@dataclass(frozen=True)
class RunState:
    config: Record
    summary: Record  # empty until the run has ended
    is_running: bool | None  # None if the file system cannot tell
    metrics: list[Record]
    windows: list[Record]  # of suspicion
    events: list[Record]
    bans: dict[int, Ban]
    sites: Record
    undoing_after: int | None  # if a rollback is under way, the last step that it may keep
    samples: tuple[str, bytes] | None  # a GAN's newest picture, with its name

    @classmethod
    def read(cls, folder: Path) -> "RunState":
        """The order matters: whatever makes a line of the metrics void is read after them."""
        is_running, summary = is_locked(folder), outcome_in(folder).summary
        config = read_mapping(folder / CONFIG) if (folder / CONFIG).exists() else {}
        metrics, windows = _in_order(read_lines(folder / METRICS)), _in_order(read_lines(folder / SUSPICION))
        events = read_lines(folder / EVENTS)
        bans = read_bans(folder, config["workers"], config["f"]) if {"workers", "f"} <= config.keys() else {}
        kept = None if summary else _undoing_after(metrics, events, bans)
        if kept is not None:
            metrics, windows = ([each for each in lines if each["step"] <= kept] for lines in (metrics, windows))
        sites = read_sites(folder)
        return cls(config, summary, is_running, metrics, windows, events, bans, sites, kept, _newest_samples(folder))

    @property
    def step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    @property
    def attackers(self) -> int:
        return self.config.get("attackers") or 0

    @property
    def has_audits(self) -> bool:
        return isinstance(self.config.get("audit"), dict)

    @property
    def defence(self) -> str:
        """As a summary words it. A stored config says `auto` only where no single rule runs."""
        if self.config.get("rule") != "auto":
            return self.summary.get("defence") or "rule"
        if self.has_audits:
            return VERIFIED
        return VOTED if self.config.get("f") else NO_DEFENCE

    def events_of(self, *kinds: str) -> list[Record]:
        return [event for event in self.events if event["kind"] in kinds]

    def role(self, rank: int) -> str:
        """Only a simulation knows the roles, and it cannot vouch for a worker on another host."""
        if rank < self.attackers:
            return "attacker"
        return "unknown" if self.config.get("cluster") else "honest"


def _in_order(records: list[Record]) -> list[Record]:
    """A file that was cut and written again while it was read has some steps twice. The later lines hold."""
    kept: list[Record] = []
    for record in records:
        while kept and kept[-1]["step"] >= record["step"]:
            kept.pop()
        kept.append(record)
    return kept


def _undoing_after(metrics: list[Record], events: list[Record], bans: dict[int, Ban]) -> int | None:
    """A ban is written first, and the steps that it undoes leave the metrics last. Each line counts the bans so far."""
    if not metrics:
        return None
    places = {event["worker"]: place for place, event in enumerate(events) if event["kind"] == "banned"}
    in_order = sorted(bans, key=lambda rank: places.get(rank, len(events)))
    since_last_line = in_order[metrics[-1].get("banned", len(bans)) :]
    limits = [bans[rank].back_to for rank in since_last_line]
    return min((limit for limit in limits if limit is not None and limit < metrics[-1]["step"]), default=None)


def _newest_samples(folder: Path) -> tuple[str, bytes] | None:
    for path in sorted(folder.glob("samples/step-*.png"), reverse=True):
        with suppress(OSError):
            picture = path.read_bytes()
            if picture.endswith(PNG_END):  # or else it is being written
                return path.name, picture
    return None
