"""`trainer.py`: the command line of Garfield and Flag Aggregator, translated onto the same runtime."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import NoReturn

from quorumsgd.cli import guarded
from quorumsgd.cli.trainer.flags import build_parser, csv_path, translate
from quorumsgd.config.load import load_config
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError
from quorumsgd.system.processes import exit_now


def main(argv: Sequence[str] | None = None) -> NoReturn:
    flags = build_parser().parse_args(argv)
    exit_now(guarded(lambda: _train(flags)))


def _train(flags: Namespace) -> None:
    config = load_config(translate(flags), flags.set)
    from quorumsgd.cli.display import print_results
    from quorumsgd.cli.trainer.output import OldOutput, unused_path
    from quorumsgd.launch.cluster import start_server, start_worker
    from quorumsgd.plan.prepare import prepare
    from quorumsgd.plan.recipe import schedule_of
    from quorumsgd.record.callbacks import Callback

    plan = prepare(config)
    samples = sum(map(len, plan.job.shares))
    epoch = samples // (config.workers * config.batch)
    if not epoch:
        raise InputError(
            f"one step takes {config.workers * config.batch} samples, and there are {samples}. Lower --batch."
        )
    if flags.lr_update_freq and plan.config.schedule.is_named("constant"):
        schedule = Plugin("step", {"step_size": epoch * flags.lr_update_freq, "gamma": 0.2, "warmup": 0})
        config = plan.config.model_copy(update={"schedule": schedule})
        plan = replace(plan, job=replace(plan.job, config=config, schedule=schedule_of(config)))
    if flags.rank >= flags.num_ps:
        start_worker(plan, flags.rank - flags.num_ps)
        return
    table = csv_path(flags, plan.config.optimizer.options["lr"])
    if flags.rank:  # its model is the result if rank 0 dies
        folder = start_server(plan, flags.rank, unused_path(table, f"server{flags.rank}-run"), False, Callback())
    else:
        output = OldOutput(table, epoch, flags.acc_freq, flags.log, flags.bench)
        folder = start_server(plan, 0, unused_path(table, "run"), False, output)
        print(f"results are in {table} and {folder}", flush=True)
    with redirect_stdout(sys.stderr):  # old scripts read the standard output
        print_results(folder)
