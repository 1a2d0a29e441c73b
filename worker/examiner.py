"""Scores the server's models on a site's own held-out samples. Only the scores leave the site."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quorumsgd.compute.ballots import GUARDED, PLAIN, Report, VoteRules, usable
from quorumsgd.compute.evaluate import Marks, evaluate_in_folds
from quorumsgd.compute.learner import Learner
from quorumsgd.data.held_out import TEST, VALIDATION, HeldOut
from quorumsgd.messages import REPORT, SCORE, Message, Tensors, section
from quorumsgd.methods.base import Job
from quorumsgd.record.summary import on_validation

FOLDS = 16

# Of the model with this name and these tensors, on `TEST` or `VALIDATION` if the site has that part.
MarksOf = Callable[[str, Tensors, str], Marks | None]


@dataclass(frozen=True)
class Examiner:
    marks_of: MarksOf
    rules: VoteRules | None  # where there is a vote
    forge: Callable[[Report, int], Report] = lambda report, step: report  # what an attacker sends in its place

    def __call__(self, request: Message) -> Message:
        models = {name: model for name in (GUARDED, PLAIN) if (model := section(name, request.tensors))}
        report = self.forge(self.report_on(models), request.step)
        return Message(SCORE, request.step, values={REPORT: report.model_dump_json()})

    def report_on(self, models: Mapping[str, Tensors]) -> Report:
        """The vote goes by the validation samples if there are any, so that the test samples stay untouched."""
        scores: dict[str, dict[str, float]] = {name: {} for name in models}
        comparisons = {}
        for part, renamed in ((TEST, str), (VALIDATION, on_validation)):
            marks = {name: own for name, model in models.items() if (own := self.marks_of(name, model, part))}
            for name, own in marks.items():
                scores[name] |= {renamed(score): value for score, value in usable(own.whole).items()}
            if self.rules is not None and len(marks) == 2:
                comparisons = self.rules.compare(marks[GUARDED], marks[PLAIN])
        return Report.model_validate({"scores": scores, "comparisons": comparisons})


@dataclass(frozen=True)
class HeldOutScorer:
    """The `MarksOf` of a site whose samples the job knows."""

    job: Job
    learner: Learner
    parts: Mapping[str, HeldOut]
    rules: VoteRules | None

    def __call__(self, name: str, model: Tensors, part: str) -> Marks | None:
        held_out, config = self.parts.get(part), self.job.config
        if held_out is None:
            return None
        count, size = len(held_out.indices), config.eval_batch or config.batch
        folds, metric = 0, None
        if self.rules is not None:
            size = min(size, math.ceil(count / FOLDS))
            folds, metric = min(FOLDS, math.ceil(count / size)), self.rules.criteria[-1].name
        self.learner.load(model)
        return evaluate_in_folds(self.learner, held_out.batches(size), self.job.meters, folds, metric)
