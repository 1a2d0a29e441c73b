"""Which rule a strategy runs, and which rules cannot work in Flower."""

from collections.abc import Mapping
from typing import Any

from quorumsgd.aggregators.api import chain_of
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.condense import Condense
from quorumsgd.aggregators.monna import MoNNA
from quorumsgd.aggregators.sign_majority import SignMajority
from quorumsgd.config.plugin import read_chain
from quorumsgd.config.schema import MOST_WORKERS
from quorumsgd.errors import InputError


def chosen_chain(rule: Any, f: int, options: Mapping[str, Any]) -> Chain:
    """`auto` is `guarded`: an update here is a whole model's, and the server can neither audit nor hold a vote."""
    first, *later = read_chain(rule, "rule")
    if f and not later and first.is_named("auto"):
        return chain_of("guarded", f, {**first.options, **options})
    return chain_of(rule, f, options)


def check_suits_flower(chain: Chain, fraction_train: float, has_step_size: bool) -> None:
    if chain.root_size:
        problem = "needs a gradient from the server's own data, and a strategy has none. Choose another rule"
    elif "loss_after" in chain.needs:
        problem = "needs a loss on the server's own data, and a strategy has none. Choose another rule"
    elif isinstance(chain.rule, Condense | MoNNA):
        problem = "trusts its pivot, and no node is known to be honest. Choose another rule, such as nnm+median"
    elif isinstance(chain.rule, SignMajority) and not has_step_size:
        problem = "would move each weight by 1 in every round. Set step_size, for example to 0.001"
    elif chain.rule.needs_every_round and fraction_train < 1:
        problem = f"needs every node in every round, but fraction_train is {fraction_train}. Set it to 1"
    else:
        return
    raise InputError(f"rule {chain.name} {problem}.")


def trim_of(chain: Chain, f: int) -> int:
    """How many values statistics and metrics lose at either end."""
    return 0 if chain.rule.is_plain_mean and not chain.before else f


def least_replies(chain: Chain, f: int) -> int:
    """The fewest that suit the rule and its options, and leave something after trimming."""
    least = max(chain.min_rows(f), 2 * trim_of(chain, f) + 1)
    enough = next((n for n in range(least, least + MOST_WORKERS) if chain.accepts(n, f)), least)
    chain.check(enough, f)  # raises the cause if no number suits
    return enough
