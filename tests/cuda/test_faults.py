"""GPUs that do not work, cannot be counted, or fail in the middle of a run."""

import os
import sys
import threading

import pytest
import torch

from quorumsgd import QuorumError, run
from quorumsgd.deploy import supervisor
from quorumsgd.hardware.gpus import is_fatal
from tests.commands import events, metrics, pids, reach, summary, until
from tests.cuda.plugins import breaking_loss
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers

JOB = {"workers": 3, "f": 1, "steps": 3}


@pytest.mark.parametrize("transport", ["rpc", "inprocess"])
def test_an_old_driver_leaves_the_cpu_working_and_auto_names_it(commands, tmp_path, stand_in, transport):
    stand_in.restart(old_driver=True)
    config = commands.config(**JOB, optimizer="adam", transport=transport)
    commands.start("run", config, "--out", "cpu", "--set", "device=cpu").succeeds()
    for arguments in (["run", config, "--out", "auto"], ["check", config]):
        refused = commands.start(*arguments)
        assert refused.wait() == 2 and "cuda:0 is listed but cannot be used" in refused.output
        assert "driver" in refused.output.partition("Mend")[0] and "set device to cpu" in refused.output
    assert not (tmp_path / "auto").exists()


def test_a_mig_device_is_counted_without_starting_the_driver(commands, tmp_path, stand_in):
    (tmp_path / "asks.py").write_text(
        "import torch\n"
        "def model():\n"
        "    assert torch.cuda.device_count() == 1\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    config = commands.config(**JOB, model="asks.py:model", device="cuda")
    commands.start("run", config, "--out", "out", prelude=see_a_mig_device).succeeds()
    assert [worker["replies"] for worker in summary(tmp_path / "out")["workers"]] == [3, 3, 3]


def see_a_mig_device():
    os.environ["CUDA_VISIBLE_DEVICES"] = "MIG-0"


@pytest.mark.parametrize(("device", "expected"), [("auto", [{0}, {0}, {1}, {0}]), ("cuda:1", [{1}] * 4)])
def test_each_process_touches_only_its_own_gpu(commands, tmp_path, stand_in, device, expected):
    config = commands.config(**JOB | {"steps": ENDLESS}, device=device, attack="alie", eval_every=2, checkpoint_every=2)
    launcher = commands.start("run", config, "--out", "out")
    reach(tmp_path / "out", 5)
    assert [stand_in.contexts(pid) for _, pid in sorted(pids(tmp_path / "out").items())] == expected
    assert not stand_in.contexts(launcher.pid)


def test_after_a_fatal_error_a_worker_exits_and_its_supervisor_restarts_it(commands, tmp_path, stand_in):
    loss, out = breaking_loss(tmp_path, where="'--rank=0' in os.sys.argv"), tmp_path / "out"
    cluster(commands, **JOB | {"steps": ENDLESS}, loss=loss, deadline=5)
    command, stop = [sys.executable, "-m", "quorumsgd", "worker", str(tmp_path / "job.yaml"), "--rank=0"], []
    watcher = threading.Thread(target=supervisor.supervise, args=(tmp_path / "watched", command, lambda: bool(stop)))
    start_server(commands), start_workers(commands, [1, 2])
    watcher.start()
    try:
        until(lambda: len(events(out, "joined", 0)) == 2)
        seen = len(metrics(out))
        until(lambda: any(record["replies"] == 3 for record in metrics(out)[seen:]))
    finally:
        stop.append(True)
        watcher.join()
    assert "illegal memory access" in events(out, "rejected", 0)[0]["detail"]
    log = (tmp_path / "watched/log.txt").read_text()
    assert "worker 0 has lost its GPU" in log and "exited with status 75, and is restarted" in log


def test_a_fatal_error_ends_a_run_in_one_process_with_its_cause(tmp_path, stand_in):
    with pytest.raises(QuorumError, match="has lost its GPU to .*illegal memory access") as raised:
        run(JOB | {"transport": "inprocess", "loss": breaking_loss(tmp_path)})
    assert raised.value.exit_status == 1


def test_an_attack_that_breaks_its_gpu_fails_the_run_like_any_other(commands, tmp_path, stand_in):
    (tmp_path / "own.py").write_text(
        "from tests import stand_in\ndef attack(gradient):\n    stand_in.break_gpu()\n    return -gradient\n"
    )
    failed = commands.start("run", commands.config(**JOB, attack="own.py:attack"), "--out", "out")
    assert failed.wait() == 1 and "the attack of worker 0 failed at step 1" in failed.output


@pytest.mark.parametrize(
    ("text", "fatal"),
    [
        ("CUDA error: device-side assert triggered", True),
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", True),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("CUDA error: out of memory", False),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_which_errors_are_fatal(text, fatal):
    assert is_fatal(RuntimeError(text), torch.device("cuda", 0)) == fatal


def test_any_error_is_fatal_once_the_gpu_answers_no_more(stand_in):
    torch.ones(1, device="cuda")
    stand_in.break_gpu()
    assert is_fatal(ValueError("a library's own words"), torch.device("cuda", 0))
