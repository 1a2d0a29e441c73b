"""What a verifier is."""

from collections.abc import Sequence, Set
from typing import Any

from quorumsgd.errors import Halted
from quorumsgd.link.base import Tasks
from quorumsgd.ps.events import workers_text
from quorumsgd.ps.roster import Banned, Roster, Undo
from quorumsgd.ps.verify.claim import Claims
from quorumsgd.record.bans import BANS


class Verifier:
    """This one trusts every result."""

    _audits = 0

    @property
    def audits(self) -> int:
        """How many tasks it has had repeated."""
        return self._audits

    def may_end_at(self, step: int) -> None:
        """As far as is known now, the run ends with this step at the earliest."""

    def begin(self, tasks: Tasks) -> None:
        """These tasks are about to go out, each to its shard's own worker. They are as the workers will decode them."""

    def verdicts(self, step: int, answered: Set[int], claims: Claims) -> Sequence[Banned]:
        """These shards have valid results. Name the liars among their workers, or among those of earlier rounds."""
        return ()

    def last_verdicts(self, step: int) -> Sequence[Banned]:
        """Finish the audits that are under way."""
        return ()

    def export(self) -> dict[str, Any]:
        """Return what a checkpoint's manifest should keep."""
        return {"audits": self.audits}

    def load(self, state: dict[str, Any]) -> None:
        self._audits = state.get("audits", 0)


def doubt(roster: Roster, step: int, false: Sequence[Banned]) -> Exception:
    """Return what to raise if more than f have failed. Nobody is banned, but their work is undone in case they lie."""
    for ban in false:
        roster.events.record(step, ban.peer, "doubted", ban.detail)
    lines = [f"  worker {ban.peer}: {ban.detail}\n" for ban in false]
    if roster.banned:
        undo = f"which deleting {roster.folder / BANS} undoes"
        lines.insert(0, f"  {workers_text(roster.banned)}: banned earlier, {undo}\n")
    halt = Halted(
        f"at step {step}, more than f={roster.options.f} workers have failed an audit, "
        f"so the server's own result is in doubt.\n{''.join(lines)}"
        "If these workers lie, replace them or raise f. Or else check that the server has their data and code, and "
        "sound hardware. Then add --resume.\n"
        "If they are honest and only round otherwise, raise audit.tolerance, which lets lies of that size pass too."
    )
    back_to = [ban.back_to for ban in false if ban.back_to is not None]
    return Undo(min(back_to), halt) if back_to else halt
