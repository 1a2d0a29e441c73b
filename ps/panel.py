"""Has the sites score the model on their own held-out data, and keeps what they have reported."""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quorumsgd.compute.ballots import GUARDED, Report, clamped_mean
from quorumsgd.compute.evaluate import Scores
from quorumsgd.compute.learner import Learner
from quorumsgd.messages import REPORT, SCORE, Failure, Message, Outcome, Tensors, prefixed
from quorumsgd.ps.poll import Poll
from quorumsgd.ps.stalls import NoQuorum
from quorumsgd.ps.vote import Vote
from quorumsgd.ps.waiting import RETRY_SECONDS, Waiting
from quorumsgd.record.model_file import write_model
from quorumsgd.record.sites import remove_sites, write_sites

log = logging.getLogger("quorumsgd")


@dataclass
class Panel:
    """This one asks nobody, for a job whose sites have nothing to score on."""

    trained: Callable[[], Learner]  # shards must first put their columns together
    initial: Scores = field(default_factory=dict, init=False)

    @property
    def chosen(self) -> Learner:
        """The model that the run would deliver now."""
        return self.trained()

    def snapshot(self) -> dict[str, Any]:
        return self.chosen.snapshot()

    def has_seen(self, step: int) -> bool:
        return True

    def consult(self, step: int) -> None:
        """Raise `Interrupted` or `Halted`, and change nothing, if too few sites answer."""

    def scores(self, step: int) -> Scores:
        """Return those of the run's scores that come from the sites, if they have seen this step."""
        return {}

    def counts(self) -> dict[str, float]:
        """Return what the record of an evaluated step says besides."""
        return {}

    def finish(self) -> dict[str, Any]:
        """Return what the summary says of the choice."""
        return {}

    def facts_of(self, rank: int) -> dict[str, Any]:
        return {"scores": None}

    def export(self) -> dict[str, Any]:
        return {}

    def load(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class SitePanel(Panel):
    poll: Poll
    waiting: Waiting
    folder: Path
    vote: Vote | None
    run_scores: Container[str]  # those for which the sites' mean stands as the whole run's

    def __post_init__(self) -> None:
        self._roster = self.poll.roster
        self._step: int | None = None
        self._reports: dict[int, tuple[int, Report]] = {}  # each site's latest, with its step

    @property
    def chosen(self) -> Learner:
        return self._models()[self._name_of_chosen]

    def has_seen(self, step: int) -> bool:
        return self._step == step

    def consult(self, step: int) -> None:
        models = self._models()
        if self.vote is not None and (not step or self.vote.has_ended):
            models = {GUARDED: self.trained()}
        tensors: Tensors = {}
        for name, learner in models.items():
            tensors = {**tensors, **prefixed(name, learner.snapshot())}
        fresh = self._reports_on(Message(SCORE, step, tensors))
        self._step = step
        self._reports |= {rank: (step, report) for rank, report in fresh.items()}
        if self.vote is not None and step:
            barred = self._roster.barred()
            self.vote.count(
                step, fresh, {rank: each for rank, (_, each) in self._reports.items() if rank not in barred}
            )
        if not step:
            self.initial = self.scores(0)
        self._write()

    def scores(self, step: int) -> Scores:
        """A score counts if more than f sites report it, so that no liar can add one."""
        by_name: dict[str, list[float]] = {}
        for its_step, report in self._reports.values():
            for name, score in report.scores.get(self._name_of_chosen, {}).items() if its_step == step else ():
                by_name.setdefault(name, []).append(score)
        f = self._roster.options.f
        known = {name: each for name, each in by_name.items() if len(each) > f and name in self.run_scores}
        return {name: clamped_mean(scores, f) for name, scores in known.items()}

    def counts(self) -> dict[str, float]:
        return {} if self.vote is None else self.vote.counts()

    def finish(self) -> dict[str, Any]:
        if self.vote is None:
            return {}
        for name, learner in self._models().items():
            write_model(learner.model.state_dict(), self.folder / f"{name}.safetensors")
        return self.vote.facts()

    def facts_of(self, rank: int) -> dict[str, Any]:
        if rank not in self._reports:
            return {"scores": None}
        step, report = self._reports[rank]
        facts = {"scores": report.scores.get(self._name_of_chosen) or None, "scored_at": step}
        return facts if self.vote is None else facts | self.vote.facts_of(rank, report)

    def export(self) -> dict[str, Any]:
        reports = [[rank, step, report.model_dump()] for rank, (step, report) in self._reports.items()]
        state = {"sites": {"step": self._step, "initial": self.initial, "reports": reports}}
        return state if self.vote is None else state | self.vote.export()

    def load(self, state: Mapping[str, Any]) -> None:
        stored = state.get("sites", {"step": None, "initial": {}, "reports": []})
        self._step, self.initial = stored["step"], stored["initial"]
        self._reports = {rank: (step, Report.model_validate(report)) for rank, step, report in stored["reports"]}
        if self.vote is not None:
            self.vote.load(state)
        if self._step is None:
            remove_sites(self.folder)
        else:
            self._write()

    @property
    def _name_of_chosen(self) -> Any:
        return GUARDED if self.vote is None else self.vote.chosen

    def _models(self) -> dict[str, Learner]:
        return {GUARDED: self.trained()} | ({} if self.vote is None else self.vote.rival())

    def _write(self) -> None:
        facts = {"step": self._step} | ({} if self.vote is None else self.vote.facts())
        write_sites(self.folder, facts, [self.facts_of(rank) for rank in range(self._roster.options.workers)])

    def _reports_on(self, request: Message) -> dict[int, Report]:
        """Ask again until all but f of the connected sites have reported."""
        roster, reports = self._roster, dict[int, Report]()
        self.waiting.begin()
        while True:
            roster.view(request.step)
            present = self.poll.present()
            outcomes = self.poll.ask(dict.fromkeys(sorted(present - reports.keys()), request))
            read = {rank: _report_in(outcome, request) for rank, outcome in outcomes.items()}
            reports |= {rank: each for rank, each in read.items() if isinstance(each, Report)}
            failures = {rank: each for rank, each in read.items() if isinstance(each, Failure)}
            if failures or not present:
                self.waiting.stop.check()  # a signal may have reached sites too, and the run must not differ for it
            may_fail = max(roster.options.f, roster.options.workers - roster.options.quorum)
            if len(reports) >= max(1, len(present) - may_fail):
                break
            if self.waiting.is_out_of_patience() or not roster.caller.wait(RETRY_SECONDS):
                raise _too_few(request.step, len(reports), failures)
        for rank, failure in sorted(failures.items()):
            if failure.kind == "rejected":
                text = f"worker {rank} has not scored the model of step {request.step}: {failure.detail}"
                roster.events.warn_once(rank, text, topic="scoring")
        return dict(sorted(reports.items()))


def _report_in(outcome: Outcome, request: Message) -> Report | Failure:
    if isinstance(outcome, Failure):
        return outcome
    text = outcome.values.get(REPORT)
    try:
        if (outcome.op, outcome.step) == (request.op, request.step) and isinstance(text, str):
            return Report.model_validate_json(text)
    except ValidationError:
        pass
    return Failure("rejected", "what it sent is no report of scores")


def _too_few(step: int, count: int, failures: Mapping[int, Failure]) -> NoQuorum:
    reasons = "".join(f"  worker {rank}: {failure.detail}\n" for rank, failure in sorted(failures.items())[:10])
    return NoQuorum(
        f"only {count} sites have scored the model of step {step}.\n{reasons}"
        "Mend or start them, then add --resume. If they only need longer, raise deadline."
    )
