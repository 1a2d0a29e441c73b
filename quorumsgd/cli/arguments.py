"""The command line's grammar."""

import argparse
from pathlib import Path

from quorumsgd.registry import REGISTRIES
from quorumsgd.version import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="quorumsgd",
        description="Train a PyTorch model across workers of which some lie, break or vanish.",
        epilog="Exit status: 0 done, 1 the run failed, 2 bad config or input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"quorumsgd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, config: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".", allow_abbrev=False)
        if config is not None:
            sub.add_argument("config", type=_path, metavar="CONFIG", nargs=config or None, help="a YAML config")
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="KEY=VALUE",
                help="override a key, as in rule=krum or attack.z=2; may be repeated",
            )
        return sub

    run = command("run", "run a whole job on this host", config="?")
    run.add_argument("--out", type=_path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    server = command("server", "run one server of a cluster", config="")
    server.add_argument("--rank", type=int, default=0, help="its place in cluster.servers (default: 0)")
    server.add_argument("--out", type=_path, metavar="DIR", required=True, help="the run's folder")
    for resumable in (run, server):
        resumable.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --out")
    worker = command("worker", "run one worker of a cluster", config="")
    worker.add_argument("--rank", type=int, required=True, help="its place in cluster.workers")
    keys = command("keys", "make the key files for a cluster", config="")
    keys.add_argument("--out", type=_path, metavar="DIR", help="where to write them (default: the config's `keys`)")
    corrupt = command("corrupt", "write the training images, warped, for the attack lotka_volterra", config="?")
    corrupt.add_argument("--out", type=_path, metavar="DIR", required=True, help="a new folder")
    command("check", "check a config, and print it with every default filled in", config="?")
    listing = command("list", "list the plug-ins of one kind")
    listing.add_argument("kind", choices=list(REGISTRIES))
    listing.add_argument("--json", action="store_true", help="print a JSON list of objects")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()
