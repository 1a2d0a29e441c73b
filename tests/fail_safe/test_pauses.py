"""A process that is stopped, as by Ctrl-Z, counts none of that time against anyone."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.commands import events, summary, until
from tests.fail_safe.faults import in_workers
from tests.runs.jobs import undisturbed

WAITS = """
import time
from quorumsgd.system.clock import Clock

changed, started = Clock().condition(), time.monotonic()
with changed:
    changed.wait_for(lambda: print(flush=True), 1.5)
print(time.monotonic() - started)
"""


def test_a_wait_goes_on_after_a_pause_for_what_was_left_of_it():
    with subprocess.Popen([sys.executable, "-c", WAITS], stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        assert float(process.stdout.read().split()[-1]) >= 3  # the pause counts as half a second at most


def stop_everyone(mark, rank, server, request, answer):
    """Stop the whole job, in the middle of a round."""
    if (rank, request.op, request.step) == (1, "grad", 3) and not mark.exists():
        mark.touch()
        os.killpg(0, signal.SIGSTOP)
        time.sleep(0.3)  # so that the server looks before the reply is there
    return answer()


@pytest.mark.parametrize(
    "keys",
    [{"f": 0}, {"transport": "grpc"}, {"servers": 3, "isolate": True, "audit": False}],
    ids=["rpc without f", "grpc", "servers and gateways under a rule"],
)
def test_a_job_that_is_stopped_for_longer_than_its_patience_ends_as_if_it_had_not_been(commands, tmp_path, keys):
    out, job = tmp_path / "out", {"workers": 4, "f": 1, "steps": 6, "deadline": 4, "patience": 4} | keys
    job["grace"] = 1000 if job.get("audit", True) else None  # so that only the deadline makes a worker late
    prelude = in_workers(stop_everyone, tmp_path / "stopped")
    command = commands.start("run", commands.config(**job), "--out", "out", prelude=prelude)
    try:
        until((tmp_path / "stopped").exists)
        time.sleep(5)
    finally:
        os.killpg(command.pid, signal.SIGCONT)
    command.succeeds()
    assert not events(out, "late") and not events(out, "lost")
    assert summary(out)["model_sha256"] == undisturbed(job, isolate=None)
