"""The f that the rule gets where each round draws too few workers to carry all of `f`."""

import logging
import math
from itertools import accumulate
from typing import TypeVar

from quorumsgd.aggregators.chain import Chain
from quorumsgd.config.schema import Config
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.methods.base import Method

log = logging.getLogger("quorumsgd")

RISK = 0.01  # the share of rounds that may draw more faulty workers than the rule withstands

AnyConfig = TypeVar("AnyConfig", bound=Config)


def with_round_f(config: AnyConfig, chain: Chain, method: Method) -> AnyConfig:
    """Choose the least f that at most `RISK` of the draws exceed, or else the highest that the rule allows."""
    workers, f, drawn = config.workers, config.f, method.rows_per_round(config.workers)
    if not method.draws_workers(workers):
        if config.round_f is not None:
            raise InputError(
                f"round_f is {config.round_f}, but method {config.method.name} draws no random share of the workers "
                "here. Remove round_f, or use local_sgd with a fraction below 1."
            )
        return config
    round_f = config.round_f
    highest = chain.highest_f(drawn, min(f, (drawn - 1) // 2))
    if round_f is None and highest in (f, None):  # all of f fits, or the rule will say why it cannot run
        return config
    chances = chances_of_more(workers, f, drawn)
    if round_f is None:
        round_f = min(highest or 0, next(most for most, chance in enumerate(chances) if chance <= RISK))
    chance = chances[min(round_f, drawn)]
    if chance > RISK and not chain.rule.is_plain_mean:
        log.warning(
            f"rule {chain.name} runs with f={round_f} on the {drawn} workers of a round. With {f} of {workers} faulty, "
            f"{chance:.1%} of the rounds draw more than that. Draw more workers to make it rarer."
        )
    min_f = round_f if config.min_f in (None, f) else config.min_f
    if min_f is not None and min_f > round_f:
        raise Infeasible(f"min_f is {min_f}, but a round's f is {round_f}. Set min_f to {round_f} or less.")
    return config.model_copy(update={"round_f": round_f, "min_f": min_f})


def chances_of_more(workers: int, faulty: int, drawn: int) -> list[float]:
    """For k from 0 to `drawn`, the chance that a draw holds more than k of the faulty: the hypergeometric tail."""
    all_draws = _log_ways(workers, drawn)
    exactly = [
        math.exp(_log_ways(faulty, k) + _log_ways(workers - faulty, drawn - k) - all_draws) for k in range(drawn, 0, -1)
    ]
    return list(accumulate(exactly, initial=0.0))[::-1]


def _log_ways(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1) if k <= n else -math.inf
