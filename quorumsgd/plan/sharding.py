"""Whether a job's model and updates travel in pieces, and whether its shards can work."""

from quorumsgd.attacks.campaign import Campaigns
from quorumsgd.errors import InputError
from quorumsgd.link.columns import BLOCK
from quorumsgd.methods.base import Job, Method

LARGE_MODEL_BYTES = 1 << 24  # below this, pieces cost more in round trips than they save in memory and time


def check_shards(job: Job, campaigns: Campaigns) -> None:
    shards, size = job.config.shards, job.initial.size
    most = max(1, size // BLOCK)
    if shards > most:
        raise InputError(
            f"shards is {shards}, and each needs {BLOCK} parameters, but the model trains only {size:,}.\n"
            f"Set shards to {most}{' or less' if most > 1 else ''}."
        )
    if shards > 1 and job.chain.rule.state_has_columns and has_informed_attackers(campaigns):
        raise InputError(
            f"attack {job.config.attack_name} is shown the state of rule {job.chain.name}, and with shards no process "
            "has all of that.\nSet shards to 1, which gives the same result."
        )


def has_informed_attackers(campaigns: Campaigns) -> bool:
    return any(campaign.attack.knows_honest and campaign.ranks for campaign in campaigns)


def travels_in_pieces(job: Job, method: Method, campaigns: Campaigns) -> bool:
    """A lone server uses pieces where it can add the updates up as they come. Informed attackers need them whole."""
    config = job.config
    if config.shards > 1:
        return True
    is_large = job.initial.size * job.initial.dtype.itemsize >= LARGE_MODEL_BYTES
    is_running_mean = config.pools_shards and config.compress.is_named("none") and method.works_by_columns
    is_lone_process = config.servers == 1 and config.transport != "inprocess"
    return is_large and is_running_mean and is_lone_process and not has_informed_attackers(campaigns)
