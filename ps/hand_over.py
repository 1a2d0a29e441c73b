"""The run's last errand: each site gets the model."""

import logging
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.compute.learner import Learner
from quorumsgd.messages import Failure, Message, Outcome
from quorumsgd.ps.poll import Poll
from quorumsgd.record.best import BEST
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.layout import MODEL
from quorumsgd.record.model_file import read_model
from quorumsgd.record.parcel import DECLINED, FINAL_MODEL, KEPT, Parcel
from quorumsgd.transport.caller import COMPUTING, LATE, LOST, POLL_SECONDS

log = logging.getLogger("quorumsgd")

SECONDS_TO_SAY_BUSY = 3  # a site that is silent on an earlier request for so long is taken for frozen
SECONDS_TO_CONNECT = 10
MOST_NAMED = 10


@dataclass
class HandOver(Callback):
    poll: Poll
    learner: Learner
    folder: Path
    first_step: int  # after which this process began

    def finished(self, summary: Record) -> None:
        if summary["status"] != "finished":
            return
        # A resume with no step left has not waited for the workers.
        outcomes = self._ask_all(self._request(summary), awaits_absent=summary["steps"] == self.first_step)
        # One that is still busy with it has the model, and ends its writing even after the server has gone.
        kept = [rank for rank, outcome in outcomes.items() if _says(outcome, KEPT) or outcome is COMPUTING]
        if kept:
            log.info(f"{_named(kept)} got a copy of the model.")
        lacking: dict[str, list[int]] = {}
        for rank, outcome in outcomes.items():
            if rank not in kept and not _says(outcome, DECLINED):
                reason = outcome.detail if isinstance(outcome, Failure) else "it did not say that it has kept it"
                lacking.setdefault(reason, []).append(rank)
        if lacking:
            listed = "; ".join(f"{_named(ranks)} ({reason})" for reason, ranks in lacking.items())
            log.warning(
                f"the model has not reached {listed}.\n"
                f"Run `quorumsgd export {shlex.quote(str(self.folder))} --out model`, and send that folder."
            )

    def _request(self, summary: Record) -> Message:
        """It holds nothing of any site, and no score."""
        parcel, files = Parcel(self.learner), {"model": MODEL} | ({"best": BEST} if summary.get("best") else {})
        tensors = {name: parcel.packed(read_model(self.folder / file, "model")) for name, file in files.items()}
        values = {"sha256": summary["model_sha256"], "chosen": summary.get("chosen")}
        return Message(FINAL_MODEL, summary["steps"], tensors, values)

    def _ask_all(self, request: Message, awaits_absent: bool) -> dict[int, Outcome]:
        """A site that is still at an earlier request gets one deadline to end it. Barred ones are sent nothing."""
        roster, caller = self.poll.roster, self.poll.roster.caller
        due = set(range(roster.options.workers)) - roster.barred()
        outcomes: dict[int, Outcome] = {}
        started = caller.now()
        while due:
            ready = due & caller.idle_connections().keys()
            outcomes.update(caller.ask(dict.fromkeys(ready, request)))
            due -= ready
            waited = caller.now() - started
            alive = caller.computing() | caller.idle_connections().keys()
            awaited = due & (caller.connected() if waited < SECONDS_TO_SAY_BUSY else alive)
            if awaits_absent and waited < SECONDS_TO_CONNECT:
                awaited = due
            if not awaited or waited > self.poll.timeouts.deadline or caller.stop.requested:
                break
            caller.wait(POLL_SECONDS)
        outcomes |= {rank: LATE if rank in caller.connected() else LOST for rank in due}
        return dict(sorted(outcomes.items()))


def _says(outcome: Outcome, value: str) -> bool:
    return isinstance(outcome, Message) and outcome.values.get(value) is True


def _named(ranks: Collection[int]) -> str:
    more = f" and {len(ranks) - MOST_NAMED} more" if len(ranks) > MOST_NAMED else ""
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, list(ranks)[:MOST_NAMED]))}{more}"
