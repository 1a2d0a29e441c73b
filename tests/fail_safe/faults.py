"""Faults at a chosen worker and step, and what a run's folder says afterwards."""

import os
import signal
from functools import partial

from tests.commands import events, metrics, until

# For a run that is meant to give up. It is also how long its processes have to start, so it cannot be much shorter.
SHORT_PATIENCE = 8


def in_workers(fault, *arguments):
    """Return a prelude that hands each request to `fault(*arguments, rank, server, request, answer)`.

    Calling `answer()` gives the reply of a sound worker.
    """
    return partial(_wrap_workers, partial(fault, *arguments))


def _wrap_workers(fault):
    from quorumsgd.worker.worker import Worker

    handle = Worker.handle

    def faulty_handle(self, server, request):
        return fault(self.rank, server, request, partial(handle, self, server, request))

    Worker.handle = faulty_handle


def miss_a_deadline(out, victim, step, rank, server, request, answer):
    """One worker sits on one step's request until the server has called it late."""
    if (rank, request.op, request.step) == (victim, "grad", step):
        until(lambda: any(event["step"] == step for event in events(out, "late", victim)))
    return answer()


def die(victim, step, rank, server, request, answer):
    """One worker dies at one step's request, however often it is restarted."""
    if (rank, request.op, request.step) == (victim, "grad", step):
        os.kill(os.getpid(), signal.SIGKILL)
    return answer()


def without_restarts():
    """A prelude, after which a local run's dead workers stay dead."""
    from quorumsgd.launch import restarts

    restarts.MOST_RESTARTS = 0


def recorded_steps(out):
    return [record["step"] for record in metrics(out)]


def saved_steps(out):
    return sorted(int(folder.name.removeprefix("step-")) for folder in out.glob("checkpoint/step-*"))


def warnings_with(words, output):
    return [line for line in output.splitlines() if line.startswith("warning") and words in line]
