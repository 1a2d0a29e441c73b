"""Checks between the keys of a config, and the defaults that depend on other keys."""

import logging
from collections import Counter

from quorumsgd.config.attackers import total_attackers
from quorumsgd.config.schema import Config, Resolved
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.registry.options import locate

log = logging.getLogger("quorumsgd")


def settle(config: Config) -> Resolved:
    """Check the keys against each other, and return the config with nothing left unset."""
    workers, f = config.workers, config.f
    if not config.pools_shards:
        check_honest_majority(config)
    elif f >= workers:
        raise Infeasible(
            f"f={f} needs at least {f + 1} workers, since one must be honest, but workers is {workers}.\n"
            f"Set workers to {f + 1} or more, or f to {workers - 1} or less."
        )
    quorum = workers - f if config.quorum is None else config.quorum
    if quorum > workers:
        raise Infeasible(f"quorum is {quorum}, but workers is {workers}. Set quorum to {workers} or less.")
    min_f = f if config.min_f is None else config.min_f
    if min_f > f:
        raise Infeasible(f"min_f is {min_f}, but f is {f}. Set min_f to {f} or less, or raise f.")
    if config.rule_f > f:
        raise Infeasible(f"round_f is {config.round_f}, but f is {f}. Set round_f to {f} or less, or raise f.")
    if config.grace is not None and quorum == workers and not config.pools_shards:
        log.warning(f"grace changes nothing, since quorum is all {workers} workers. Lower quorum, or set f.")
    _check_early_stop(config)
    _check_servers(config)
    _check_shards(config)
    _check_cluster(config)
    given_paths = {"start_from": config.start_from, "keys": config.keys}
    paths = {key: locate(path, config._folders) for key, path in given_paths.items() if path}
    resolved = Resolved.model_construct(
        None, **vars(config) | {"attackers": total_attackers(config), "quorum": quorum, "min_f": min_f, **paths}
    )
    resolved._folders = config._folders
    return resolved


def check_honest_majority(config: Config, note: str = "") -> None:
    workers, f = config.workers, config.f
    if 2 * f >= workers:
        raise Infeasible(
            f"f={f} needs at least {2 * f + 1} workers (2f + 1), since the honest must be a majority, but workers is "
            f"{workers}.{note}\nSet workers to {2 * f + 1} or more, or f to {(workers - 1) // 2} or less."
        )


def _check_early_stop(config: Config) -> None:
    if config.early_stop is None:
        return
    if config.keep_best is None:
        raise InputError("early_stop needs a score to watch. Set keep_best, for example to validation_loss.")
    if not config.eval_every:
        raise InputError("early_stop counts evaluations, and eval_every is 0. Set that to a number of steps.")


def _check_servers(config: Config) -> None:
    servers, faulty = config.servers, config.f_servers
    if servers < 2 * faulty + 1:
        raise Infeasible(
            f"f_servers={faulty} needs at least {2 * faulty + 1} servers, but servers is {servers}.\n"
            f"Set servers to {2 * faulty + 1} or more, or f_servers to {(servers - 1) // 2} or less."
        )
    if servers < 3 * faulty + 1:
        log.warning(
            f"with {servers} servers and f_servers={faulty}, silent servers can stop the run, and one that restarts "
            f"cannot catch up unless the others' states are equal. Use {3 * faulty + 1}."
        )
    if not faulty and not config.server_attack.is_named("none"):
        log.warning(f"server_attack is {config.server_attack.name}, but f_servers is 0, so no server attacks.")


def _check_shards(config: Config) -> None:
    if config.shards > 1 and config.transport == "inprocess":
        raise InputError(
            f"shards is {config.shards}, and each shard is a process, but transport is inprocess.\n"
            "Set transport to rpc or grpc, or set shards to 1."
        )


def _check_cluster(config: Config) -> None:
    if config.cluster is None:
        return
    cluster, is_grpc = config.cluster, config.transport == "grpc"
    ipv6 = [at for at in (cluster.master, *cluster.servers, *cluster.workers) if at and ":" in at.host]
    if ipv6 and not is_grpc:
        raise InputError(f"cluster lists {ipv6[0]}, and only transport grpc speaks IPv6. Set that, or use IPv4.")
    if cluster.master is not None:
        if cluster.servers or cluster.workers:
            raise InputError("cluster has both master and lists of addresses. Keep one or the other.")
        return
    servers = config.server_processes
    allowed_lengths = {"servers": {servers}}
    if not is_grpc:  # under grpc a list of workers does no harm, and `deploy ssh` takes its hosts from it
        allowed_lengths = {"workers": {config.workers}, "servers": {0, 1} if servers == 1 else {servers}}
    for role, allowed in allowed_lengths.items():
        listed, key = len(getattr(cluster, role)), config.key_that_counts(role)
        if listed not in allowed:
            raise InputError(
                f"{key} is {getattr(config, key)}, but cluster.{role} lists {listed}. List one host:port for each."
            )
    address, times = Counter(config.cluster.servers + config.cluster.workers).most_common(1)[0]
    if times > 1:
        raise InputError(f"cluster lists {address} {times} times. Give each process a port of its own.")
