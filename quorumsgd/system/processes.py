"""Starts child processes, ties them to their parent, ends them, and says how they ended. It must not import torch."""

import atexit
import ctypes
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn

from quorumsgd.errors import QuorumError, RunError, cause, error_with_status
from quorumsgd.system.clock import Clock

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
MOST_ERROR_CHARACTERS = 10_000
_PR_SET_PDEATHSIG = 1


class Child:
    """A fork that runs `main`, and dies with this process. Its methods are named as those of `subprocess.Popen`."""

    def __init__(self, main: Callable[[], object], name: str | None = None) -> None:
        context = multiprocessing.get_context("fork")  # it also renews the locks and proxies that a user's code holds
        self._last_words, writer = context.Pipe(duplex=False)
        with writer:
            self._process = context.Process(target=_live, args=(main, os.getpid(), writer.send_bytes), name=name)
            self._process.start()
        self.pid, self.sentinel = self._process.pid or 0, self._process.sentinel
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int:
        self._process.join()
        return self._process.exitcode or 0

    def last_words(self) -> QuorumError | None:
        """Return the error that `main` has raised, if it has."""
        with suppress(EOFError):
            if self._last_words.poll():
                return reported_error(json.loads(self._last_words.recv_bytes()))
        return None


def _live(main: Callable[[], object], parent: int, tell_parent: Callable[[bytes], None]) -> None:
    die_with(parent)
    try:
        main()
    except Exception as error:
        if not isinstance(error, QuorumError):
            traceback.print_exc()
        report = error_report(error)
        tell_parent(json.dumps(report).encode())
        exit_now(report["status"])
    exit_now(0)


def fork(main: Callable[[], object]) -> int:
    """Return the id of a bare child, which reports nothing. Unlike `Child`, it works in a daemonic process too."""
    parent = os.getpid()
    flush_output()
    pid = os.fork()
    if pid == 0:
        try:
            die_with(parent)
            main()
        finally:
            exit_now(0)
    return pid


def spawn(command: Sequence[str], output: IO[str], ignoring: Collection[int] = ()) -> "subprocess.Popen[bytes]":
    """Start a program that dies with this process."""
    prepare = partial(die_with, os.getpid(), ignoring)
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, preexec_fn=prepare)


def in_child(task: Callable[[], Any], purpose: str) -> Any:
    """Return the result of a task that would leave this process unable to fork, as starting CUDA does."""
    reader, writer = os.pipe()
    pid = fork(partial(_write_outcome, task, writer))
    os.close(writer)
    try:
        with open(reader) as pipe:
            text = pipe.read()
    finally:
        os.kill(pid, signal.SIGKILL)  # if a Ctrl-C has come
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not text:
        raise RunError(f"the process that {purpose} {how_it_ended(status)}. Check the memory and the GPU's driver.")
    report = json.loads(text)
    if "error" in report:
        raise reported_error(report)
    return report["result"]


def _write_outcome(task: Callable[[], Any], descriptor: int) -> None:
    try:
        report = {"result": task()}
    except Exception as error:
        report = error_report(error)
    with open(descriptor, "w") as pipe:
        json.dump(report, pipe)


def error_report(error: Exception) -> dict[str, Any]:
    """Put an error in a form that JSON can carry to another process."""
    status = error.exit_status if isinstance(error, QuorumError) else 1
    return {"error": cause(error)[:MOST_ERROR_CHARACTERS], "status": status}


def reported_error(report: dict[str, Any]) -> QuorumError:
    return error_with_status(report["status"], report["error"])


def end(children: "Collection[Child | subprocess.Popen[bytes]]", grace_seconds: float = 0) -> None:
    """Kill them in the order given. With a grace period, they first get SIGTERM and that long to end by themselves."""
    if grace_seconds:
        for child in children:
            child.terminate()
        for _ in Clock().countdown(grace_seconds):
            if all(child.poll() is not None for child in children):
                break
            time.sleep(0.02)
    for child in children:
        child.kill()
    for child in children:
        child.wait()


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):  # real-time signals have no names
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


def die_with(parent: int, ignoring: Collection[int] = ()) -> None:
    """Have the kernel kill this process when its parent dies, even while this one is frozen."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    ignore_signals(*ignoring)


def ignore_signals(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)


def share_objects_with_children() -> None:
    """Call it before a fork. A collection in a child would write to every shared object, and so copy its page."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or they outlive the interpreter, and nanobind reports triton's as leaks


def exit_now(status: int) -> NoReturn:
    """End a process that has an RPC agent, whose threads may be waiting for a frozen peer."""
    flush_output()
    os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
