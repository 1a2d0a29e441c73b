"""What every method inherits: one model on every path, faults, attacks, and clear refusals."""

import os
import signal

import pytest

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from quorumsgd.registry import METHODS
from tests.commands import events, metrics, pids, reach, summary
from tests.fail_safe.faults import without_restarts
from tests.methods.jobs import GAN, JOBS, QUDIO, TRUSTING
from tests.runs.jobs import ENDLESS, undisturbed
from tests.runs.training import with_batch_norm

HERE = {"transport": "inprocess"}
RULE = {"audit": False}  # the workers then keep a state, and the attackers stay


def test_every_method_is_tried_here():
    tried = {load_config(job).method.name for job in JOBS.values()}
    assert {entry.name for entry in METHODS.entries() if entry.built_in} == tried | {
        "sgd",
        "fedprox",  # see test_cross_device
        "own_loop",  # see tests/own_loop
    }


KILLED = JOBS | TRUSTING | {f"{name} under a rule": JOBS[name] | RULE for name in ("diloco", "sampa", "cd_grab")}


@pytest.mark.parametrize("name", KILLED)
def test_one_model_in_process_over_rpc_and_after_a_resume_and_then_a_worker_is_killed(commands, tmp_path, name):
    job, out = {"attack": "optimal_ipm", "patience": 10} | KILLED[name], tmp_path / "out"
    if name == "sampa in pairs":  # so that it has a row to spare
        job["workers"] = 8
    commands.start("run", commands.config(**job), "--out", out, "--set", "steps=5").succeeds()
    commands.start("run", "--out", out, "--resume", "--set", "steps=10").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job)
    changes = ["--set", f"steps={ENDLESS}", "--set", f"quorum={job['workers'] - 1}"]
    going = commands.start("run", "--out", out, "--resume", *changes, prelude=without_restarts)
    reach(out, 13)
    os.kill(pids(out)["worker", 2], signal.SIGKILL)
    reach(out, len(metrics(out)) + 10)
    going.signal(signal.SIGTERM)
    assert going.wait() == 130 and events(out, "lost", 2) and "afresh" not in going.output
    assert (out / f"checkpoint/step-{len(metrics(out)):08d}").is_dir()


@pytest.mark.parametrize("name", [name for name in JOBS if name != "dp_fedavg"])  # which has only the average
def test_an_attack_ruins_the_average_and_the_default_rule_recovers(name):
    is_gan, steps = "gan" in name, {"md_gan": 250, "fegan": 120, "qudio": 40}.get(name, 80)
    job = JOBS[name] | HERE | {"steps": steps, "eval_every": 0, "checkpoint_every": 0}
    if name == "qudio":
        job["model"] = "qudio"
    attack = {"name": "reverse", "scale": 30}
    clean, ruined = run(job | {"rule": "average"}), run(job | {"rule": "average", "attack": attack})
    defended = run(job | {"rule": "guarded", "attack": attack})  # a vote would train on fewer samples than the others
    if is_gan:
        assert not (ruined["frechet"] or 1e9) < 2 * clean["frechet"] and defended["frechet"] < 1.5 * clean["frechet"]
    else:
        assert ruined["accuracy"] < clean["accuracy"] - 0.3 and defended["accuracy"] > clean["accuracy"] - 0.06


@pytest.mark.parametrize("name", ["sampa", "sampa in pairs", "cd_grab", "md_gan", "fegan"])
@pytest.mark.parametrize("attack", ["optimal_shift", "fang", "gaussian", "slow_flip", "stale", "wrong_shape", "crash"])
def test_each_kind_of_attack_fits_each_form_of_reply(name, attack):
    keys = {"min_f": 0} if (name, attack) == ("sampa in pairs", "crash") else {}  # it has no row to spare
    workers = run(JOBS[name] | HERE | keys | {"attack": attack, "steps": 3, "rule": "median"})["workers"]
    assert (workers[0]["replies"] == 0) == (attack in ("wrong_shape", "crash"))
    assert (workers[0]["rejected"] > 0) == (attack == "wrong_shape")


@pytest.mark.parametrize("name", ["local_sgd", "diloco", "sam", "sampa", "sampa in pairs", "d_rr"])
@pytest.mark.parametrize("defence", [{}, {"rule": "guarded"}], ids=["verified", "rule"])  # several servers never vote
def test_four_servers_with_a_liar_give_one_servers_model(name, defence):
    job = JOBS[name] | defence | {"attack": "reverse"}
    assert undisturbed(job, servers=4, f_servers=1, server_attack="reverse") == undisturbed(job)


@pytest.mark.parametrize("name", ["local_sgd", "fegan"])
def test_another_worker_stands_in_if_the_only_one_picked_is_gone(name):
    method = JOBS[name]["method"] | {"fraction": 0.2}
    job = JOBS[name] | HERE | {"method": method, "f": 0, "attackers": 3, "attack": "crash"}
    counts = name == "fegan"  # its one reply before training
    replies = [worker["replies"] - counts for worker in run(job | {"steps": 6})["workers"]]
    assert replies[:3] == [0, 0, 0] and sum(replies) == 6


def test_fltrust_makes_the_same_local_steps_as_the_workers():
    assert run(JOBS["local_sgd"] | HERE | {"rule": "fltrust", "attack": "reverse", "steps": 40})["accuracy"] > 0.85


@pytest.mark.parametrize("name", ["sam", "md_gan with swaps"])
def test_a_round_that_fails_halfway_leaves_nothing_behind(tmp_path, name, monkeypatch):
    job = (JOBS | TRUSTING)[name] | HERE | {"rule": "centered_clipping"}
    method = METHODS.find(load_config(job).method.name, "method").factory
    handle = method.handle

    def failing(self, site, request, state):
        assert request.step != 6 or request.op not in ("descent", "collect")
        return handle(self, site, request, state)

    with monkeypatch.context() as patch, pytest.raises(QuorumError, match="no quorum at step 6"):
        patch.setattr(method, "handle", failing)
        run(job, tmp_path)
    assert run(job, tmp_path, resume=True)["model_sha256"] == undisturbed(job)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "local_sgd", "worker_momentum": 0.9}, "Set worker_momentum to 0"),
        (
            {"method": {"name": "local_sgd", "fraction": 0.5}, "f": 2, "round_f": 2, **RULE},
            "rows of 4 workers.*needs 5",
        ),
        ({"method": "dp_fedavg", "rule": "average", "compress": "int4"}, "which epsilon does not count"),
        ({"method": {"name": "local_sgd", "fraction": 0}}, "method.fraction cannot be 0"),
        ({"method": {"name": "diloco", "inner": {"name": "adamw", "rate": 1}}}, "method.inner"),
        ({"method": {"name": "diloco", "keep_inner_state": True}, "f": 1, "audit": 1}, "kept from earlier steps"),
        ({"method": {"name": "sampa", "pairs": True}}, "Set workers to a multiple of 2"),
        ({"method": {"name": "sampa", "pairs": True}, "workers": 8, "f": 2, **RULE}, "rows of 4 workers"),
        ({"method": {"name": "sampa", "lambda": 2}}, "method.lambda cannot be 2"),
        ({"method": "cd_grab", "batch": 7}, "even number"),
        ({"method": "cd_grab", "model": with_batch_norm}, "Use GroupNorm"),
        ({"method": "cd_grab", "servers": 3}, "needs a single server"),
        ({"method": "d_rr", "batch": 300}, "Set batch to 205 or less"),
        ({"method": "md_gan", "model": "mlp"}, "model mlp is none"),
        ({"model": "mlp_gan"}, "Set method to md_gan or fegan"),
        ({"method": "fegan", "servers": 3}, "needs a single server"),
        ({"method": {"name": "md_gan", "swap_every": 5}, "f": 1, **GAN}, "attacker's discriminator"),
        ({"method": {"name": "fegan", "weighting": "kl"}, "rule": "median", **GAN}, "Set it to uniform"),
        ({"method": "fegan", "rule": "fltrust", **GAN}, "rule fltrust needs a trusted update"),
        ({"method": "fegan", "f": 1, "attack": "label_flip", **GAN}, "method is fegan: a GAN ignores labels"),
        ({"method": "fegan", "loss": "mse", **GAN}, "its own criterion"),
        ({"method": {"name": "fegan", "features": "inception"}, **GAN}, "pixels or file.py:attribute"),
        ({"model": "qudio"}, "Set data to two_digits"),
        ({"model": {"name": "qudio", "qubits": 5}, **QUDIO}, "Raise model.qubits"),
        ({"model": {"name": "qudio", "shots": 9, "gradient": "autograd"}, **QUDIO}, "cannot pass through shots"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(keys, message):
    with pytest.raises(QuorumError, match=message):
        prepare(load_config(keys))
