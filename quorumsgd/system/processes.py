"""How forked processes begin and end. This file must not import torch."""

import atexit
import ctypes
import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from quorumsgd.errors import QuorumError, RunError, cause, error_with_status

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies, even while this one is frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def share_objects_with_children() -> None:
    """Call it before a fork. A collection in a child would write to every shared object, and so copy its page."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or they outlive the interpreter, and nanobind reports triton's as leaks


def exit_now(status: int) -> NoReturn:
    """End a process that has an RPC agent, whose threads may be waiting for a frozen peer."""
    flush_output()
    os._exit(status)


def how_it_ended(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def in_child(task: Callable[[], Any], purpose: str) -> Any:
    """Return the result of a task that would leave this process unable to fork, as starting CUDA does."""
    (reader, writer), parent = os.pipe(), os.getpid()
    flush_output()
    if not (child := os.fork()):
        try:
            die_with(parent)
            with open(writer, "w") as pipe:
                json.dump(_report(task), pipe)
        finally:
            exit_now(0)
    os.close(writer)
    try:
        with open(reader) as pipe:
            text = pipe.read()
    finally:
        os.kill(child, signal.SIGKILL)  # if a Ctrl-C has come
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not text:
        raise RunError(f"the process that {purpose} {how_it_ended(status)}. Check the memory and the GPU's driver.")
    report = json.loads(text)
    if "error" in report:
        raise error_with_status(report["status"], report["error"])
    return report["result"]


def _report(task: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"result": task()}
    except Exception as error:
        return {"error": cause(error), "status": error.exit_status if isinstance(error, QuorumError) else 1}


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
