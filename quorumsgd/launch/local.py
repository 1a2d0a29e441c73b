"""`quorumsgd run`: check everything, claim the folder, and run the whole job on this host."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.errors import Restartable, RunError
from quorumsgd.launch.forked import run_processes
from quorumsgd.launch.in_process import run_in_process
from quorumsgd.launch.open_files import allow_open_files
from quorumsgd.launch.signals import stop_on_signals
from quorumsgd.plan.data import DataCache
from quorumsgd.plan.identity import own_contents
from quorumsgd.plan.memo import Memo
from quorumsgd.plan.own_loop import refuse_own_loop
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.same_job import check_same_job
from quorumsgd.plan.survey import on_this_host
from quorumsgd.plan.trial import try_job
from quorumsgd.record.agreement import read_agreement, write_agreement
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.folder import claim
from quorumsgd.record.layout import CONFIG
from quorumsgd.record.migrations import as_it_began

log = logging.getLogger("quorumsgd")


def prepare_local(
    config: Config,
    cache: DataCache | None = None,
    will_fork: bool = False,
    memo: Memo | None = None,
    agreement: Agreement | None = None,
) -> Plan:
    """Check a config whose workers all run here, so that their own data is here too. A resume has an `agreement`."""
    memo = memo or Memo()
    plan = prepare(config, cache, partial(on_this_host, stored=agreement), memo)
    refuse_own_loop(plan.config, plan.method)
    plan = replace(plan, own_data=memo("shards", plan.config, ["optimizer"], partial(own_contents, plan)))
    kind_of_optimizer = plan.config.model_copy(update={"optimizer": Plugin(plan.config.optimizer.name)})
    memo("trial", kind_of_optimizer, ["seed", "split"], partial(try_job, plan, will_fork))
    return plan


def run_job(config: Config, out: Path, resume: bool, display: Callback) -> Path:
    """Return the folder with the results. A process that forks the job's must not have computed with torch."""
    config = as_it_began(config, out / CONFIG) if resume else config
    agreement = read_agreement(out) if resume else None
    plan = prepare_local(config, will_fork=config.transport != "inprocess", agreement=agreement)
    return run_plan(plan, out, resume, display)


def _optimizer_text(optimizer: Plugin) -> str:
    rate = optimizer.options.get("lr")
    return f"{optimizer.name} at {rate:g}" if isinstance(rate, int | float) else optimizer.name


def run_plan(plan: Plan, out: Path, resume: bool, display: Callback) -> Path:
    config, loaders = plan.config, plan.config.loaders or 0
    if config.transport != "inprocess":
        allow_open_files(config.transport, peers=config.workers + 2 * config.server_processes, loaders=loaders)
    else:
        allow_open_files(config.transport, peers=config.servers, loaders=loaders * config.workers)
    with (
        claim(out, config, range(config.servers), resume, partial(check_same_job, plan)) as starts,
        stop_on_signals() as stop,
    ):
        for start in starts.values():
            write_agreement(start.folder, plan.data.agreement)
        attack = f"{config.attackers} attacking with {config.attack_name}" if config.attackers else "no attack"
        log.info(
            f"training {config.model.name} ({plan.learner.size:,} parameters) on {config.data.name}: "
            f"{config.workers} workers ({config.transport}), {attack}, f={config.f}"
            + ("" if config.round_f is None else f" ({config.round_f} in a round)")
            + (f", {config.shards} shards" if config.shards > 1 else "")
            + f", optimizer {_optimizer_text(config.optimizer)}"
            + (f" with worker_momentum {config.worker_momentum:g}" if config.worker_momentum else "")
            + f". Defence: {plan.defence}."
        )
        if config.transport == "inprocess":
            try:
                run_in_process(plan, starts, stop, display)
            except Restartable as error:  # no supervisor watches this process
                raise RunError(str(error)) from error
            return out
        return starts[run_processes(plan, starts, stop, display)].folder
