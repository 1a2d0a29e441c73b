"""The `quorumsgd` command. Torch loads only once a command needs it."""

import io
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pkgutil import resolve_name

from quorumsgd.cli.arguments import build_parser
from quorumsgd.errors import QuorumError
from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.system.processes import exit_now

log = logging.getLogger("quorumsgd")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a closed terminal must not end the run
            print(label + self.format(record), file=sys.stderr, flush=True)  # the live display swaps sys.stderr


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    status = guarded(lambda: resolve_name(arguments.handler)(arguments))
    if arguments.command in ("server", "worker"):
        exit_now(status)
    return status


def guarded(command: Callable[[], None]) -> int:
    """Run a command with its log on the console, and turn its outcome into an exit status."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot spell
    debug = bool(os.environ.get("QUORUMSGD_DEBUG"))
    log.handlers, log.propagate = [_Console()], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    sys.path.append(os.getcwd())  # for `module:attribute` plug-ins; last, so that the user's files shadow nothing
    try:
        command()
        sys.stdout.flush()
    except QuorumError as error:
        log.log(logging.INFO if error.exit_status == 130 else logging.ERROR, error, exc_info=debug)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
