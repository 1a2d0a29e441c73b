"""Workers that die, freeze, come late or fail, as real processes."""

import os
import signal

from tests.commands import events, metrics, pids, reach, summary, until
from tests.fail_safe.faults import without_restarts
from tests.runs.jobs import ENDLESS, cluster, replies_become, start_server, start_workers


def test_a_killed_worker_is_lost_at_once_and_a_frozen_one_is_late_until_it_thaws(commands, tmp_path):
    """What each costs in deadlines is tested on the virtual clock."""
    out = tmp_path / "out"
    config = commands.config(workers=5, f=2, min_f=0, steps=ENDLESS, deadline=4)
    command = commands.start("run", config, "--out", "out", prelude=without_restarts)
    reach(out, 5)
    os.kill(pids(out)["worker", 0], signal.SIGKILL)
    replies_become(out, 4)
    assert not events(out, "late", 0) and len(until(lambda: events(out, "lost", 0))) == 1
    os.kill(pids(out)["worker", 3], signal.SIGSTOP)
    replies_become(out, 3)
    reach(out, len(metrics(out)) + 150)  # past a checkpoint, which must not wait for it either
    os.kill(pids(out)["worker", 3], signal.SIGCONT)
    replies_become(out, 4)
    assert not events(out, "rejected")  # its late reply was not taken for a new one
    assert "worker 0 was lost" in command.output and "worker 3 is late" in command.output


def test_a_late_starter_and_a_restarted_worker_join(commands, tmp_path):
    out = tmp_path / "out"
    cluster(commands, workers=3, f=1, min_f=0, steps=ENDLESS, deadline=2, audit=False)
    server, (first, _) = start_server(commands), start_workers(commands, [0, 1])
    replies_become(out, 2)
    start_workers(commands, [2])
    replies_become(out, 3)
    first.kill()
    replies_become(out, 2)
    start_workers(commands, [0])
    replies_become(out, 3)
    assert [len(events(out, "joined", rank)) for rank in range(3)] == [2, 1, 1]
    assert "worker 0 came without its state" in server.output


def test_the_model_waits_while_there_is_no_quorum(commands, tmp_path):
    out = tmp_path / "out"
    config = commands.config(workers=3, f=1, min_f=0, steps=ENDLESS, deadline=0.5, audit=False)
    commands.start("run", config, "--out", "out")
    reach(out, 5)
    for rank in (0, 1):
        os.kill(pids(out)["worker", rank], signal.SIGSTOP)
    stuck_at = max(until(lambda rank=rank: events(out, "late", rank))[-1]["step"] for rank in (0, 1))
    assert len(metrics(out)) < stuck_at
    os.kill(pids(out)["worker", 0], signal.SIGCONT)
    reach(out, stuck_at + 5)
    assert min(record["replies"] for record in metrics(out)) == 2


def test_with_all_workers_dead_the_server_saves_names_them_and_exits_1(commands, tmp_path):
    out = tmp_path / "out"
    config = commands.config(workers=3, steps=ENDLESS, patience=3)
    command = commands.start("run", config, "--out", "out", prelude=without_restarts)
    reach(out, 5)
    for (role, _), pid in pids(out).items():
        if role == "worker":
            os.kill(pid, signal.SIGKILL)
    assert command.wait() == 1 and all(
        f"worker {rank}: not connected at 127.0.0.1:" in command.output for rank in range(3)
    )
    done = len(metrics(out))
    resumed = commands.start("run", "--out", "out", "--resume", "--set", f"steps={done + 3}").succeeds()
    assert f"resuming after step {done}." in resumed.output and summary(out)["steps"] == done + 3


def test_workers_exit_by_themselves_once_their_server_is_gone_for_good(commands, tmp_path):
    cluster(commands, workers=2, steps=ENDLESS, patience=4)
    server, workers = start_server(commands), start_workers(commands, [0, 1])
    reach(tmp_path / "out", 2)
    server.kill()
    assert [(worker.wait(30), "no server" in worker.output) for worker in workers] == [(1, True)] * 2


def test_a_workers_exception_reaches_the_servers_log_with_rank_and_cause(commands, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import multiprocessing, torch\n"
        "calls = []\n"
        "def loss(outputs, targets):\n"
        "    calls.append(multiprocessing.current_process().name)\n"
        "    if calls.count('worker-0') == 3:\n"
        "        raise MemoryError('out of memory\\x1b[2J\\nerror: forged')\n"
        "    return torch.nn.functional.cross_entropy(outputs, targets)\n"
    )
    config = commands.config(workers=3, f=1, min_f=0, steps=6, loss="flaky.py:loss", device="cpu")
    output = commands.start("run", config, "--out", "out").succeeds().output
    assert "worker 0 was rejected at step" in output and "failed with MemoryError: out of memory" in output
    assert "flaky.py, line 6" in output and "\x1b" not in output and "\nerror: forged" not in output
    assert [worker["replies"] for worker in summary(tmp_path / "out")["workers"]] == [5, 6, 6]
