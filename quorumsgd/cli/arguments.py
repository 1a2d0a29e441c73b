"""The command line's grammar."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

from quorumsgd.registry import REGISTRIES
from quorumsgd.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quorumsgd",
        description="Train a PyTorch model across workers of which some lie, break or vanish.",
        epilog="Exit status: 0 done, 1 the run failed, 2 bad config or input, 3 the model diverged, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"quorumsgd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    command = partial(_add_command, commands, "commands")
    operation = partial(_add_command, commands, "operate")
    run = command("run", "run a whole job on this host", config="?")
    run.add_argument("--out", type=_path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    server = command("server", "run one server of a cluster", config="?")
    server.add_argument("--rank", type=int, default=0, help="its place in cluster.servers (default: 0)")
    server.add_argument("--out", type=_path, metavar="DIR", required=True, help="the run's folder")
    for resumable in (run, server):
        resumable.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --out")
    worker = command("worker", "run one worker of a cluster", config="?")
    worker.add_argument("--rank", type=int, required=True, help="its place in cluster.workers")
    copy = worker.add_mutually_exclusive_group()
    copy.add_argument("--out", type=_path, metavar="DIR", help="for its copy of the model (default: runs/site-RANK)")
    copy.add_argument("--no-copy", action="store_true", help="keep no copy of the model")
    keys = command("keys", "make the key files for a cluster", config="?")
    keys.add_argument("--out", type=_path, metavar="DIR", help="where to write them (default: the config's `keys`)")
    keys.add_argument("--renew", metavar="NAME", help="a new certificate, as for worker-3, that revokes the old one")
    keys.add_argument("--days", type=float, metavar="N", help="until a certificate expires (default: 365)")
    status = operation("status", "show a job's step, and the state of each worker")
    evict = operation("evict", "shut a worker out of a job")
    admit = operation("admit", "let an evicted worker back in")
    for each in (status, evict, admit):
        each.add_argument("out", type=_path, metavar="DIR", help="the run's folder")
    status.add_argument("--json", action="store_true", help="print a JSON object")
    for each in (evict, admit):
        each.add_argument("rank", type=rank, metavar="RANK", help="the worker's")
    _add_stored_model(command("evaluate", "score a run's model, on its own or other data"), exports=False)
    _add_stored_model(command("export", "write a run's model as its ecosystem loads it"), exports=True)
    _add_predict(command("predict", "predict for a table, images, texts or arrays"))
    _add_deploy(command("deploy", "start, watch and stop a job on a cluster"))
    _add_bench(command("bench", "run the cells of a grid that are missing, and report on it"))
    report = command("report", "write a page, tables and figures for a run or a grid")
    report.add_argument("folder", type=_path, metavar="DIR", help="the folder of a run or a benchmark")
    report.add_argument("--score", metavar="NAME", help="rank a grid by this score, such as f1 (default: accuracy)")
    corrupt = command("corrupt", "write the training images, warped, for the attack lotka_volterra", config="?")
    corrupt.add_argument("--out", type=_path, metavar="DIR", required=True, help="a new folder")
    command("check", "check a config, and print it with every default filled in", config="?")
    listing = _add_command(commands, "listing", "list", "list the plug-ins of one kind")
    listing.add_argument("kind", choices=list(REGISTRIES))
    listing.add_argument("--json", action="store_true", help="print a JSON list of objects")
    return parser


def _add_command(
    group: Any, module: str, name: str, purpose: str, config: str | None = None
) -> argparse.ArgumentParser:
    """`NAME_command` in `module` runs it. `config` is None without one, "?" if it is optional, and "" if required."""
    description = f"{purpose[0].upper()}{purpose[1:]}."
    sub: argparse.ArgumentParser = group.add_parser(name, help=purpose, description=description, allow_abbrev=False)
    sub.set_defaults(handler=f"quorumsgd.cli.{module}:{name}_command")
    if config is not None:
        sub.add_argument("config", type=_path, metavar="CONFIG", nargs=config or None, help="a YAML config")
        purpose = "override a key, as in rule=krum or attack.z=2; may be repeated"
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=purpose)
    return sub


def _add_stored_model(command: argparse.ArgumentParser, exports: bool) -> None:
    command.add_argument("folder", type=_path, metavar="DIR", help="the run's folder, or a checkpoint in it")
    which = command.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="the model that keep_best has kept, not the final one")
    which.add_argument("--step", type=int, metavar="N", help="the checkpoint of this step")
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in data.test=new.csv")
    if exports:
        command.add_argument("--out", type=_path, metavar="DIR", required=True, help="a new folder")
    else:
        command.add_argument("--json", action="store_true", help="print a JSON object")


def _add_predict(predict: argparse.ArgumentParser) -> None:
    add = predict.add_argument
    add("folder", type=_path, metavar="DIR", help="a run, a site's copy or an export, or a .safetensors file in one")
    add("samples", type=_path, metavar="FILE", help="a table, an image, a folder of images, texts or arrays")
    add("--out", type=_path, metavar="FILE", help="the CSV file to write (default: standard output)")
    add("--best", action="store_true", help="the model that keep_best has kept, not the final one")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy a column, such as an id; may be repeated")
    add("--missing", choices=["refuse", "skip", "mean"], help="for a row with an empty cell (default: as in training)")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', where the table's cells leave that open")
    add("--encoding", metavar="NAME", help="the file's, such as cp1251 (default: UTF-8, the training's, or detected)")
    add("--model", metavar="FILE.py:NAME", help="builds the network, in place of the run's own code")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU if there is one")


def _add_bench(bench: argparse.ArgumentParser) -> None:
    bench.add_argument("grid", type=_path, metavar="GRID", help="a YAML grid, or a ready-made one such as quick")
    bench.add_argument(
        "--out", type=_path, metavar="DIR", help="the benchmark's folder (default: runs/ and GRID's name)"
    )
    bench.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key of the base")
    bench.add_argument("--jobs", type=int, metavar="N", help="cells at a time (default: by cores and GPUs)")
    bench.add_argument("--dry-run", action="store_true", help="check the grid and list its cells, and run nothing")
    bench.add_argument("--retry-failed", action="store_true", help="also run the cells that failed")
    bench.add_argument("--slurm", action="store_true", help="run the cells as a Slurm array")
    bench.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--gpus=1")


def _add_deploy(deploy: argparse.ArgumentParser) -> None:
    actions = deploy.add_subparsers(dest="action", required=True, metavar="ACTION")
    command = partial(_add_command, actions, "deploy")
    ssh = command("ssh", "run a job on hosts that you can reach with ssh", config="")
    slurm = command("slurm", "submit a job to Slurm", config="")
    kubernetes = command("kubernetes", "write manifests, a Dockerfile and a Compose file", config="")
    for target in (ssh, slurm, kubernetes):
        target.add_argument("--out", type=_path, metavar="DIR", required=True, help="the job's folder")
    for target in (ssh, slurm):
        target.add_argument("--resume", action="store_true", help="go on with the job in --out")
        target.add_argument("--dry-run", action="store_true", help="print what would be started, and start nothing")
        target.add_argument("--detach", action="store_true", help="return once the job has started")
        target.add_argument("--python", default=sys.executable, help="the hosts' Python (default: this one's path)")
    for target in (slurm, kubernetes):
        target.add_argument("--gpus", type=int, default=0, metavar="N", help="GPUs for each process (default: 0)")
    for role in ("servers", "workers"):
        ssh.add_argument(f"--{role}", type=_path, metavar="FILE", help=f"one host a line (default: cluster.{role})")
    ssh.add_argument("--ssh-config", type=_path, metavar="FILE", help="in place of ~/.ssh/config")
    ssh.add_argument("--workdir", default="~/.quorumsgd", metavar="DIR", help="on the hosts (default: %(default)s)")
    slurm.add_argument("--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--time=60")
    kubernetes.add_argument("--name", default="quorumsgd", help="of the job (default: %(default)s)")
    kubernetes.add_argument("--image", default="quorumsgd:local", help="default: %(default)s")
    kubernetes.add_argument("--storage", default="10Gi", help="of each server's volume (default: %(default)s)")
    kubernetes.add_argument("--data-claim", metavar="NAME", help="a PersistentVolumeClaim to mount at /data")
    kubernetes.add_argument(
        "--expose",
        nargs="?",
        const="LoadBalancer",
        choices=["LoadBalancer", "NodePort"],
        help="each server's gRPC port",
    )
    kubernetes.add_argument("--outside", type=int, default=0, metavar="N", help="the last N workers get no pod")
    status = command("status", "show the state of each process")
    logs = command("logs", "print each process's log")
    logs.add_argument("--follow", action="store_true", help="go on until the job ends, and fetch its results")
    logs.add_argument("--only", metavar="NAME", help="one process, as in worker-3")
    for action in (status, logs, command("stop", "checkpoint and end the job, and fetch what it has")):
        action.add_argument("out", type=_path, metavar="DIR", help="the job's folder")


def rank(text: str) -> int:
    """Its name is in argparse's message."""
    return int(text.lower().removeprefix("worker-"))


def _path(text: str) -> Path:
    return Path(text).expanduser()
