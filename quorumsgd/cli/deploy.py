"""What each action of `quorumsgd deploy` does."""

from argparse import Namespace
from pathlib import Path

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import Config
from quorumsgd.deploy.containers import Containers
from quorumsgd.deploy.hosts import seats_of
from quorumsgd.deploy.job import Job, as_deployed_before, read_record
from quorumsgd.deploy.slurm import SlurmJob
from quorumsgd.deploy.ssh import SshJob
from quorumsgd.errors import InputError, printable, suggest


def ssh_command(arguments: Namespace) -> None:
    config = _config(arguments)
    seats = seats_of(config, {"servers": arguments.servers, "workers": arguments.workers})
    where = {"python": arguments.python, "workdir": arguments.workdir, "ssh_config": arguments.ssh_config}
    _launch(SshJob.plan(config, seats, arguments.out, arguments.resume, **where), arguments)


def slurm_command(arguments: Namespace) -> None:
    config = _config(arguments)
    how = {"python": arguments.python, "gpus": arguments.gpus, "options": arguments.sbatch}
    job = SlurmJob.plan(config, arguments.out, arguments.resume, **how)
    from quorumsgd.plan.prepare import check_for_cluster

    check_for_cluster(config.model_copy(update={"device": "cpu", "cluster": None}))  # now, not after hours in the queue
    _launch(job, arguments)


def kubernetes_command(arguments: Namespace) -> None:
    config = _config(arguments)
    from quorumsgd.plan.prepare import check_built_in

    check_built_in(config.model_copy(update={"cluster": None}))
    pods = arguments.name, arguments.image, arguments.gpus, arguments.storage, arguments.data_claim
    Containers(config, *pods, arguments.expose, arguments.outside).write(arguments.out)
    print(f"wrote {arguments.out}. Build the image from its Dockerfile, then run `kubectl apply -f` on its manifests/.")


def status_command(arguments: Namespace) -> None:
    job = _open(arguments.out)
    for peer, state in job.states().items():
        details = [f"{key} {state[key]}" for key in ("pid", "restarts") if state.get(key)]
        print(printable(", ".join([f"{peer} on {job.place(peer)}: {state['state']}", *details])))


def logs_command(arguments: Namespace) -> None:
    job = _open(arguments.out)
    names = [peer.slug for peer in job.peers]
    if arguments.only not in (None, *names):
        raise InputError(f"--only names no process of this job. {suggest(arguments.only, names)}")
    if arguments.follow:
        _follow(job, arguments.only)
    else:
        job.print_logs(arguments.only)


def stop_command(arguments: Namespace) -> None:
    _open(arguments.out).stop()
    print(f"the job has ended, and what it has is in {arguments.out}")


def _config(arguments: Namespace) -> Config:
    from quorumsgd.plan.transport import with_usable_transport

    config = with_usable_transport(load_config(arguments.config, arguments.set))
    return as_deployed_before(config, arguments.out) if getattr(arguments, "resume", False) else config


def _launch(job: SshJob | SlurmJob, arguments: Namespace) -> None:
    if arguments.dry_run:
        print(job.describe())
        return
    job.start()
    print(
        f"started {len(job.peers)} processes. `quorumsgd deploy status|logs|stop` take the folder {arguments.out}",
        flush=True,
    )
    if not arguments.detach:
        _follow(job)


def _open(out: Path) -> Job:
    record = read_record(out)
    return SshJob(out, record) if record["kind"] == "ssh" else SlurmJob(out, record)


def _follow(job: Job, only: str | None = None) -> None:
    print(f"results are in {job.follow(only)}")
