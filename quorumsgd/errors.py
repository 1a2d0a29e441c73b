"""The errors that users see, and helpers that word them."""

import difflib
import os
import reprlib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class QuorumError(Exception):
    """The base class of quorumsgd's errors. The message names the cause and the fix.

    An error about a config, a file or an argument is also a `ValueError`.

    Attributes:
        exit_status: The status with which the `quorumsgd` command exits after this error.
    """

    exit_status = 1


class InputError(QuorumError, ValueError):
    """A config, file or argument cannot be used."""

    exit_status = 2


class Infeasible(InputError):
    """A config is well formed, but has too few workers for what it asks."""


class RunError(QuorumError):
    """A run that had started cannot go on."""


class Halted(RunError):
    """The next step cannot be made, and the state before it is sound and can be saved."""


class Restartable(RunError):
    """This process is of no more use, as after a fatal CUDA error, and a new one may well work."""

    exit_status = 75  # EX_TEMPFAIL


class Diverged(QuorumError):
    """The run has ended and its files are written, but the model's loss has exploded."""

    exit_status = 3


class Interrupted(QuorumError):
    """A signal asked the run to stop."""

    exit_status = 130


def error_with_status(status: int, message: str) -> QuorumError:
    """Rebuild an error that another process of this run reported."""
    return {2: InputError, 130: Interrupted}.get(status, RunError)(message)


@contextmanager
def needs_extra(extra: str, user: str) -> Iterator[None]:
    """Surround the import of a library that comes only with an extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{user} needs {error.name}. Run: pip install 'quorumsgd[{extra}]'") from None


def check_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise InputError(f"{what} has format {found}, and this release reads {known}. Upgrade quorumsgd.")


@contextmanager
def reading(path: object, fix: str) -> Iterator[None]:
    """Surround the parsing of a stored file, so that whatever is amiss in it is one clear error."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). {fix}") from None


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to a misspelt word, or else all choices."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(str(word).lower(), known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none, so remove it."


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """Quote a value from outside, shortened and without control characters."""
    return _SHORT.repr(value)


def printable(text: str, limit: int = 500) -> str:
    """Shorten a peer's text and escape whatever could forge a log line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])


def cause(error: BaseException) -> str:
    """Describe an exception in one phrase, with the place in the user's code that it came from."""
    if isinstance(error, QuorumError):
        return str(error)
    text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else text


def is_users(filename: str) -> bool:
    ours = os.path.dirname(__file__)
    return not filename.startswith((ours, sysconfig.get_path("stdlib"), "<")) and "-packages" not in filename
