"""Whoever lies or fails, the default ends on the bits of the run in which nobody does."""

import json

import pytest
import torch

from quorumsgd import run
from quorumsgd.errors import RunError
from quorumsgd.ps import server
from quorumsgd.registry import ATTACKS
from tests.commands import events, metrics
from tests.verified.jobs import JOB, bans, clean_hash

NOT_STEADY = {"none", "rare_lies", "poison_buffers"}  # the last needs running statistics
LATE = {"name": "sign_flip", "start": 55}


def one_huge_lie(gradient, step):
    return torch.full_like(gradient, 1e15) if step == 30 else gradient


def lies_in_one_step(gradient, step, at: int):
    return -gradient if step == at else gradient


def one_bit(gradient, step):
    return torch.cat([gradient[:-1], gradient[-1:].nextafter(gradient[-1:] + 1)]) if step > 20 else gradient


@pytest.mark.parametrize("attack", sorted({entry.name for entry in ATTACKS.entries()} - NOT_STEADY))
def test_no_attack_of_four_in_five_changes_the_model(attack):
    summary = run(JOB | {"steps": 11, "f": 4, "attack": attack})
    assert summary["model_sha256"] == clean_hash(steps=11)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"batched": True},
        {"wire": "bfloat16"},
        {"method": "sam"},
        {"method": {"name": "local_sgd", "local_steps": 2, "fraction": 0.6}, "batched": True},
        {"optimizer": "adam", "schedule": "cosine", "validation": 0.1, "keep_best": "validation_loss", "eval_every": 5},
    ],
    ids=str,
)
def test_liars_that_begin_late_are_undone(keys, tmp_path):
    summary = run(JOB | keys | {"f": 2, "attack": LATE}, tmp_path / "attacked")
    assert summary["model_sha256"] == run(JOB | keys, tmp_path / "clean")["model_sha256"]
    assert bans(summary).keys() == {0, 1} and summary["undone_steps"] >= 40
    attacked, clean = (metrics(tmp_path / name) for name in ("attacked", "clean"))
    for name in ("step", "loss", "accuracy"):
        assert [record.get(name) for record in attacked] == [record.get(name) for record in clean]
    assert not (tmp_path / "attacked" / "undo").exists()
    if "keep_best" in keys:
        assert len({(tmp_path / name / "best.safetensors").read_bytes() for name in ("attacked", "clean")}) == 1


def test_the_events_and_the_summary_say_what_was_undone(tmp_path):
    """Step 65 is a closing one, so it is checked whole. 40 steps back lies step 24, and the point before that is 20."""
    summary = run(JOB | {"f": 1, "attack": {"name": lies_in_one_step, "at": 65}}, tmp_path)
    (undone,) = events(tmp_path, "undone")
    assert undone["detail"].startswith("steps 21 to 64 ") and summary["undone_steps"] == 44
    assert json.loads((tmp_path / "bans.json").read_text())["bans"] == [{"worker": 0, "step": 65, "back_to": 24}]


def test_a_liar_whose_first_result_is_false_costs_no_step():
    summary = run(JOB | {"f": 3, "attack": "reverse"})
    assert (bans(summary), summary["undone_steps"]) == ({0: 1, 1: 1, 2: 1}, 0)


@pytest.mark.parametrize("by", ["server", "peers"])
def test_a_huge_lie_is_caught_in_its_own_step_though_three_collude(by):
    summary = run(JOB | {"f": 3, "attack": one_huge_lie, "audit": {"by": by}})
    assert bans(summary) == {0: 30, 1: 30, 2: 30} and summary["model_sha256"] == clean_hash()


def test_a_lie_of_one_bit_is_undone():
    summary = run(JOB | {"f": 1, "attack": one_bit})
    assert bans(summary).keys() == {0} and summary["model_sha256"] == clean_hash()


def test_a_worker_with_poisoned_data_is_undone_in_a_batched_simulation():
    summary = run(JOB | {"batched": True, "f": 2, "attack": {"name": "label_flip", "start": 30}})
    assert len(bans(summary)) == 2 and summary["model_sha256"] == clean_hash(batched=True)


def test_with_peers_the_server_computes_only_disputes(monkeypatch):
    from quorumsgd.ps.verify.recompute import Recomputer

    computed, result = [], Recomputer.result
    monkeypatch.setattr(Recomputer, "result", lambda self, task: computed.append(task.step) or result(self, task))
    honest = run(JOB | {"f": 1, "audit": {"by": "peers"}})
    assert honest["audits"] > 70 and computed == []
    attacked = run(JOB | {"f": 1, "audit": {"by": "peers"}, "attack": LATE})
    assert bans(attacked).keys() == {0} and attacked["model_sha256"] == clean_hash() and min(computed) >= 55


def test_a_crash_between_a_ban_and_its_rollback_only_delays_the_rollback(tmp_path, monkeypatch):
    job = JOB | {"f": 1, "checkpoint_every": 2, "attack": {"name": "sign_flip", "start": 45}}
    with monkeypatch.context() as patch, pytest.raises(RunError, match="ZeroDivisionError"):
        patch.setattr(server.Server, "_undo", lambda *_: 1 / 0)
        run(job, tmp_path)
    summary = run(job, tmp_path, resume=True)
    assert summary["model_sha256"] == clean_hash() and summary["undone_steps"] >= 40
    assert [record["step"] for record in metrics(tmp_path)] == list(range(1, 71))


def test_more_liars_than_f_halt_the_run_with_their_work_undone(tmp_path):
    job = JOB | {"f": 1, "attackers": 2, "attack": LATE}
    with pytest.raises(RunError, match="more than f=1 workers have failed an audit"):
        run(job, tmp_path)
    assert len(metrics(tmp_path)) < 55 and [event["worker"] for event in events(tmp_path, "doubted")] == [0, 1]
    assert run(job | {"f": 2}, tmp_path, resume=True)["model_sha256"] == clean_hash()


def test_several_servers_ban_for_themselves():
    keys = {"servers": 4, "f_servers": 1, "server_attack": "reverse", "steps": 12}
    summary = run(JOB | keys | {"f": 2, "attack": "reverse"})
    assert bans(summary) == {0: 1, 1: 1} and summary["model_sha256"] == clean_hash(steps=12)


def test_after_a_ban_more_is_audited_while_there_may_be_more_liars():
    """Of 59 steps that are not checked whole, each has about 3 audits in place of 1, and 5 at the most."""
    job = JOB | {"attack": "reverse", "attackers": 1}
    assert run(job | {"f": 2})["audits"] - run(job | {"f": 1})["audits"] > 59
