"""A checkpoint without some worker's state is better than none, and worse than a complete one."""

import re
import signal

from tests.commands import metrics, reach, summary
from tests.fail_safe.faults import SHORT_PATIENCE, die, in_workers, recorded_steps, saved_steps, warnings_with
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers, undisturbed


def withhold_state(rank, server, request, answer):
    if request.op == "export":
        raise RuntimeError("the state is out of reach")
    return answer()


def test_a_signal_saves_the_step_though_a_worker_withholds_its_state(commands, tmp_path):
    out = tmp_path / "out"
    cluster(commands, workers=2, steps=ENDLESS, checkpoint_every=0, audit=False)
    start_workers(commands, [0])
    start_workers(commands, [1], prelude=in_workers(withhold_state))
    server = start_server(commands)
    reach(out, 5)
    server.signal(signal.SIGTERM)
    assert server.wait() == 130
    done = len(metrics(out))
    assert saved_steps(out) == [done]
    assert warnings_with("lacks the state of worker 1", server.output), server.output

    resumed = start_server(commands, "--resume", "--set", f"steps={done + 3}").succeeds()
    assert f"resuming after step {done}" in resumed.output
    assert recorded_steps(out) == list(range(1, done + 4))


def test_after_a_worker_is_killed_a_resume_prefers_the_complete_checkpoint(commands, tmp_path):
    out, job = tmp_path / "out", {"workers": 2, "steps": 12, "checkpoint_every": 5, "audit": False}
    config = commands.config(**job, patience=SHORT_PATIENCE)
    assert commands.start("run", config, "--out", "out", prelude=in_workers(die, 1, 8)).wait() == 1
    assert saved_steps(out) == [5, 7]  # 7 is without the momentum of worker 1

    resumed = commands.start("run", "--out", "out", "--resume", "--set", "patience=60").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job)
    assert recorded_steps(out) == list(range(1, 13))
    assert "resuming after step 5" in resumed.output
    assert re.search(r"step[ -]0*7\b", resumed.output), "it does not say which checkpoint it passed over"
