"""What each command does, except `deploy`, `list` and those that operate a running job."""

import logging
import tempfile
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from quorumsgd.config.cluster import Peer
from quorumsgd.config.load import config_yaml, load_config
from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError, RunError
from quorumsgd.launch.environment import hide_unused_gpus
from quorumsgd.record.layout import CONFIG, config_to_resume, server_folder
from quorumsgd.system.files import strict_json


def run_command(arguments: Namespace) -> None:
    if arguments.resume and arguments.out is None:
        raise InputError("--resume needs the run's folder. Add --out DIR.")
    source = arguments.config
    if arguments.resume and source is None:
        source = config_to_resume(arguments.out)
    config = load_config(source, arguments.set)
    hide_unused_gpus(config.device)
    from quorumsgd.cli.display import choose_display, print_results
    from quorumsgd.launch.local import run_job

    out = arguments.out or _new_folder()
    try:
        print_results(run_job(config, out, arguments.resume, choose_display()))
    finally:
        if arguments.out is None and not any(out.iterdir()):
            out.rmdir()


def server_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    from quorumsgd.cli.display import choose_display, print_results
    from quorumsgd.launch.cluster import start_server, start_shard
    from quorumsgd.launch.survey_desk import prepare_server
    from quorumsgd.launch.survey_site import prepare_told
    from quorumsgd.plan.transport import with_usable_transport
    from quorumsgd.record.migrations import as_it_began

    if config.shards > 1 and arguments.rank:
        plan = prepare_told(with_usable_transport(config), Peer("server", arguments.rank))
        start_shard(plan, arguments.rank, arguments.out, arguments.resume)
        return
    if arguments.resume:
        config = as_it_began(config, server_folder(arguments.out, arguments.rank) / CONFIG)
    plan = prepare_server(config, arguments.rank, arguments.out, arguments.resume)
    print_results(start_server(plan, arguments.rank, arguments.out, arguments.resume, choose_display()))


def worker_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    from quorumsgd.launch.cluster import start_worker
    from quorumsgd.launch.site_copy import check_folder, keeping_in
    from quorumsgd.launch.survey_site import prepare_worker
    from quorumsgd.plan.transport import with_usable_transport

    if arguments.out is not None:
        check_folder(arguments.out)
    rank = arguments.rank
    plan = prepare_worker(with_usable_transport(config), rank)
    start_worker(plan, rank, None if arguments.no_copy else keeping_in(arguments.out, plan, rank))


def keys_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    beside = arguments.config.parent if arguments.config else Path()
    folder = arguments.out or config.keys and beside / config.keys.expanduser()
    if folder is None:
        raise InputError("there is nowhere to write the keys. Add --out DIR, or set keys in the config.")
    from quorumsgd.deploy import keys
    from quorumsgd.plan.transport import with_usable_transport
    from quorumsgd.transport.certificates import AUTHORITY, DEFAULT_DAYS
    from quorumsgd.transport.revocations import REVOKED

    config = with_usable_transport(config)
    if config.transport != "grpc" and (arguments.renew or arguments.days is not None):
        raise InputError("--renew and --days are for certificates. Set transport to grpc.")
    days = DEFAULT_DAYS if arguments.days is None else arguments.days
    options = config.options(keys.KeyOptions)
    if arguments.renew:
        path = keys.renew(folder, options, arguments.renew, days)
        print(
            f"wrote {path}. The old certificate is void at each server that has this folder's {REVOKED} "
            "beside its own file, or once it has seen the new one."
        )
        return
    files = keys.write_keys(folder, options, days)
    written = ", ".join(file.name for file in files) if len(files) <= 8 else f"{len(files)} key files"
    print(f"wrote {written} to {folder}. Give each process only its own, and set keys to its folder.")
    if config.transport == "grpc":
        print(f"No process needs {AUTHORITY}.pem. Keep it safe, since it can sign for any rank.")


def evaluate_command(arguments: Namespace) -> None:
    from quorumsgd.launch.scores import stored_scores
    from quorumsgd.launch.stored_model import find_model

    stored = find_model(arguments.folder, arguments.best, arguments.step)
    scores = stored_scores(stored, arguments.set)
    lines = (f"{name}: {_rounded(value)}" for name, value in scores.items() if value is not None)
    print(strict_json(scores, indent=2) if arguments.json else "\n".join(lines))
    stored.report_how_the_run_ended()


def export_command(arguments: Namespace) -> None:
    from quorumsgd.inference.export import export
    from quorumsgd.launch.stored_model import find_model

    stored = find_model(arguments.folder, arguments.best, arguments.step)
    print(f"wrote {arguments.out}: {export(stored, arguments.out, arguments.set)}.")
    stored.report_how_the_run_ended()


def predict_command(arguments: Namespace) -> None:
    from quorumsgd.hardware.devices import choose_device
    from quorumsgd.inference.csv_output import check_out, write_predictions
    from quorumsgd.inference.loading import load
    from quorumsgd.inference.parts import Reading

    check_out(arguments.out, arguments.samples)
    model = load(arguments.folder, best=arguments.best, model=arguments.model).to(choose_device(arguments.device))
    reading = Reading(arguments.missing, arguments.decimal, arguments.keep, arguments.encoding)
    count = write_predictions(model, arguments.samples, reading, arguments.out)
    if arguments.out is not None:
        logging.getLogger("quorumsgd").info(f"wrote {count:,} prediction{'s' * (count > 1)} to {arguments.out}.")


def bench_command(arguments: Namespace) -> None:
    if arguments.sbatch and not arguments.slurm:
        raise InputError("--sbatch is for cells that run under Slurm. Add --slurm.")
    from quorumsgd.bench.grid import read_grid

    grid = read_grid(arguments.grid, arguments.set)
    from quorumsgd.bench.run import Bench
    from quorumsgd.record.migrations import format_of_grid

    out = (arguments.out or Path("runs", arguments.grid.stem)).absolute()
    grid = replace(grid, base={**format_of_grid(out), **grid.base})
    bench = Bench(grid, out, arguments.jobs, arguments.retry_failed, arguments.sbatch if arguments.slurm else None)
    if arguments.dry_run:
        bench.describe()
        return
    cells = bench.run().cells
    print(f"{bench.tally(cells)}.")
    report_command(Namespace(folder=out, score=None))
    statuses = {cell.outcome(out).status for cell in cells}
    if "failed" in statuses:
        logging.getLogger("quorumsgd").warning("results.csv says why cells failed. Mend that, then add --retry-failed.")
    if "missing" in statuses:
        raise RunError("some cells were stopped from outside, as by a time limit. Run the same command to go on.")


def report_command(arguments: Namespace) -> None:
    from quorumsgd.bench.report import write_report

    print(f"the report is {write_report(arguments.folder, arguments.score)}")


def corrupt_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    if arguments.out.exists():
        raise InputError(f"{arguments.out} exists. Choose a new folder for --out.")
    from quorumsgd.attacks.faulty_images import write_faulty_images
    from quorumsgd.plan.prepare import prepare

    attack = config.attack
    if not isinstance(attack, Plugin):
        raise InputError("corrupt takes its options from one attack, and the config lists several. Set attack to one.")
    options = {key: value for key, value in attack.options.items() if key != "folder"}  # which is yet to come
    plan = prepare(config.model_copy(update={"attack": Plugin(attack.name, options)}))
    shards = [plan.shard(rank) for rank in range(config.workers if plan.job.shares else 0)]
    (campaign,) = plan.campaigns
    write_faulty_images(campaign.attack, shards, campaign.setting, arguments.out)
    print(f"wrote {sum(map(len, plan.job.shares)):,} images to {arguments.out}. Set attack.folder to it.")


def check_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    from quorumsgd.launch.local import prepare_local
    from quorumsgd.plan.prepare import check_for_cluster

    print(config_yaml(check_for_cluster(config) if config.cluster else prepare_local(config).config), end="")


def _rounded(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    try:
        Path("runs").mkdir(exist_ok=True)
        return Path("runs") / Path(tempfile.mkdtemp(prefix=f"{stamp}-", dir="runs")).name
    except OSError as error:
        raise InputError(f"cannot make a folder under runs/: {error.strerror}. Add --out DIR.") from None
