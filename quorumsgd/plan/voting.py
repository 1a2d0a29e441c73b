"""Whether a job has a vote, by which scores, and which of its samples each site holds out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.gross_clipping import ClippedMean
from quorumsgd.attacks.ballot import claim_for
from quorumsgd.attacks.base import Foresight
from quorumsgd.compute.ballots import LEAST_CLASS_LOSS, LOSS, PLAIN, Criterion, VoteRules
from quorumsgd.compute.learner import Learner
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.data.held_out import MOST_FOR_A_VOTE, SHARE_FOR_A_VOTE, TEST, VALIDATION, HeldOut, split_off
from quorumsgd.data.samples import Data, Indices, Samples
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError
from quorumsgd.messages import Tensors
from quorumsgd.methods.base import Job, Method, PrivateMethod
from quorumsgd.plan.requirements import Part
from quorumsgd.record.best import Goal
from quorumsgd.streams import numpy_stream
from quorumsgd.traits import Trait
from quorumsgd.worker.examiner import Examiner, HeldOutScorer

PLAIN_CHAIN = Chain((Plugin("the plain mean"),), (), ClippedMean())


def why_no_vote(config: Config, method: Method, parts: Sequence[Part]) -> str | None:
    """Return a clause. It is empty where the default rule does not run."""
    if not config.has_default_rule:
        return ""
    if not method.serves_vote:
        return f"method {config.method.name} cannot train two models"
    if config.servers > 1:
        return "several servers cannot share one"
    if not all(part.traits.offers(Trait.NUMBERED) for part in parts):
        return "a stream holds no samples out"
    return None


def vote_rules(job: Job, goal: Goal | None) -> VoteRules | None:
    """Sites vote by the loss, and by the job's own score: that of `keep_best`, or else the accuracy."""
    if not job.config.votes:
        return None
    loss = Criterion(LOSS, True, LEAST_CLASS_LOSS if job.initial.scoring else 0)
    name = goal.score.removeprefix("validation_") if goal else LOSS
    own = Criterion("accuracy", False) if not goal or name in ("loss", LOSS) else Criterion(name, goal.lower_is_better)
    return VoteRules((loss, own), job.config.workers, job.config.f)


def may_score_at_sites(method: Method) -> bool:
    """A score would reveal what a private method's noise hides, and a GAN's needs the server's samples."""
    return method.traits.offers(Trait.LABELS) and not isinstance(method, PrivateMethod)


def check_validation(config: Config, data: Data, method: Method) -> None:
    if part_cut_from_shards(config, data) == VALIDATION and not may_score_at_sites(method):
        raise InputError(
            f"validation is set, but the data is private, and under method {config.method.name} no site scores a "
            "model. Remove validation, or use another method."
        )


def has_test_at_sites(config: Config, data: Data) -> bool:
    return data.own_test is not None or part_cut_from_shards(config, data) == TEST


def part_cut_from_shards(config: Config, data: Data) -> str | None:
    """Return what the samples serve as that each site takes out of its shard, if it takes any."""
    if config.validation and data.train is None:
        return VALIDATION
    return TEST if config.votes and data.own_test is None else None


def scorer_of(job: Job, shard: Shard, learner: Learner, rules: VoteRules | None) -> HeldOutScorer:
    """A site's own test samples are read now, so that a fault in them shows before training."""
    parts = dict(shard.held_out)
    if job.data.own_test is not None and len(samples := job.data.own_test(shard.rank)):
        parts[TEST] = HeldOut(samples, np.arange(len(samples)))
    return HeldOutScorer(job, learner, parts, rules)


def foresight(job: Job, shard_of: Callable[[int], Shard], rules: VoteRules) -> Foresight:
    """Return how simulated attackers work out a vote ahead. They know every honest site's held-out samples."""
    honest = range(job.config.attackers, job.config.workers)
    scorers = cache(lambda: {rank: scorer_of(job, shard_of(rank), job.initial, rules) for rank in honest})

    def is_vetoed(learner: Learner, models: Mapping[str, Tensors], margin: float) -> bool:
        reports = dict.fromkeys(range(honest.start), claim_for(PLAIN, rules))
        for rank, scorer in scorers().items():
            reports[rank] = Examiner(replace(scorer, learner=learner), rules).report_on(models)
        return replace(rules, veto_margin=margin * rules.veto_margin).count(reports).is_vetoed

    return is_vetoed


def cut_held_out(job: Job, samples: Samples, indices: Indices, shard: int) -> tuple[Indices, dict[str, HeldOut]]:
    """Return the samples that a site trains on, and by its name the part that it holds out."""
    part = part_cut_from_shards(job.config, job.data)
    if part is None or len(indices) < 2:
        return indices, {}
    count = round(job.config.validation * len(indices))
    if part == TEST:
        count = min(MOST_FOR_A_VOTE, round(SHARE_FOR_A_VOTE * len(indices)))
    kept, held_out = split_off(indices, max(1, count), numpy_stream(job.config.seed, "held_out", shard))
    return kept, {part: HeldOut(samples, held_out)}
