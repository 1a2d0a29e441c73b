"""A job on another cluster than the login node's. Real ones need Slurm's database, so scripts play its tools."""

import json
import os

import pytest

from quorumsgd.bench import slurm as bench
from quorumsgd.config.load import load_config
from quorumsgd.deploy.job import read_record
from quorumsgd.deploy.slurm import SlurmJob
from quorumsgd.errors import Interrupted
from quorumsgd.transport.base import StopRequest

SCRIPTS = {
    "sbatch": 'touch "$queue"; echo "77;gpu"',
    "squeue": '[ "$1" = --clusters=gpu ] || exit 0; echo "CLUSTER: gpu"; [ ! -e "$queue" ] || echo PENDING',
    "scancel": '[ "$*" = "--clusters=gpu 77" ] && rm "$queue"',
}


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """Return a file that exists while job 77 is in the queue of the cluster `gpu`."""
    for name, script in SCRIPTS.items():
        (tmp_path / name).write_text(f'#!/bin/sh\nqueue="$(dirname "$0")/queue"\n{script}\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "queue"


@pytest.mark.parametrize("is_older_record", [False, True])
def test_deploy_follows_and_stops_the_job_on_its_own_cluster(queue, tmp_path, is_older_record):
    out, option = tmp_path / "out", "--clusters=gpu" if is_older_record else "--clusters=cpu,gpu"
    SlurmJob.plan(load_config({"workers": 1}), out, False, python="python", gpus=0, options=[option]).start()
    if is_older_record:
        record = read_record(out)
        del record["cluster"]
        (out / "deploy/job.json").write_text(json.dumps(record))
    job = SlurmJob(out, read_record(out))
    assert job.queue_state() == "pending" and job.place(job.peers[0]) == "Slurm job 77 on cluster gpu"
    job.stop()
    assert not queue.exists() and job.queue_state() is None


def test_bench_waits_for_and_cancels_the_array_on_its_own_cluster(queue, tmp_path):
    stop, cell = StopRequest(), tmp_path / "cell"
    stop.requested = True
    cell.mkdir()
    with pytest.raises(Interrupted):
        list(bench.run_on_slurm({cell: load_config({"workers": 1})}, tmp_path, None, ["--clusters=gpu"], stop))
    assert (tmp_path / "slurm/array.txt").exists() and not queue.exists()
    bench.await_earlier_array(tmp_path, stop)
    queue.touch()
    with pytest.raises(Interrupted):
        bench.await_earlier_array(tmp_path, stop)
