"""Whole runs under the vote."""

import json
import logging
from unittest.mock import patch

import pytest

from quorumsgd import QuorumError, load, run
from quorumsgd.attacks.ballot import claim_for
from quorumsgd.cli import main
from quorumsgd.errors import Halted
from quorumsgd.messages import REPORT, Message
from quorumsgd.record.evictions import write_eviction
from quorumsgd.record.sites import worst_site_text
from quorumsgd.worker.examiner import Examiner
from tests.commands import events, metrics, summary
from tests.vote.jobs import JOB, bits, weights

LOCAL_SGD = {"method": {"name": "local_sgd", "local_steps": 2, "fraction": 0.8}, "optimizer": {"lr": 0.1}}
DILOCO = {"method": {"name": "diloco", "local_steps": 2, "inner": {"lr": 0.05}}}
KINDS = {
    "sgd": {"worker_momentum": 0.5, "optimizer": {"name": "adam", "lr": 0.1}},
    "batched": {"worker_momentum": 0.5, "batched": True},
    "compressed": {"compress": "int4"},
    "small rounds": LOCAL_SGD,
    "batched small rounds": LOCAL_SGD | {"batched": True},
    "compressed diloco": DILOCO | {"compress": "int8"},
}


@pytest.fixture(scope="module")
def unattacked(tmp_path_factory):
    out = tmp_path_factory.mktemp("unattacked")
    run(JOB, out)
    return out


def test_what_one_site_alone_knows_is_learnt(unattacked):
    result = summary(unattacked)
    assert (result["defence"], result["chosen"], result["vetoed_by"]) == ("voted", "plain", [])
    assert 4 in result["gained_by"]
    assert weights(unattacked)["weight"].tolist() == [pytest.approx([1, -1, 3], abs=0.2)]
    assert weights(unattacked, "guarded")["weight"][0, 2] == 0
    assert bits(unattacked) == bits(unattacked, "plain")
    assert result["test_loss"] < 0.2


@pytest.mark.parametrize("kind", KINDS)
def test_each_model_is_the_one_that_its_rule_trains_alone_and_a_resume_changes_neither(kind, tmp_path):
    job = JOB | KINDS[kind] | {"steps": 8, "eval_every": 3, "validation": 0.2}
    run(job | {"steps": 4}, tmp_path / "vote")
    run(job, tmp_path / "vote", resume=True)
    for name, keys in {"plain": {"rule": "average", "f": 0}, "guarded": {"rule": "guarded"}}.items():
        run(job | keys, tmp_path / name)
        assert bits(tmp_path / "vote", name) == bits(tmp_path / name)


@pytest.mark.parametrize("transport", ["rpc", "grpc"])
def test_processes_train_and_choose_as_one_process_does(transport, commands, tmp_path):
    job = JOB | DILOCO | {"steps": 6, "compress": "int8", "attack": "ipm", "checkpoint_every": 2}
    alone = run(job, tmp_path / "alone")
    commands.start("run", commands.config(**job | {"transport": transport}), "--out", "run").succeeds()
    assert [bits(tmp_path / "run", name) for name in ("plain", "guarded")] == [
        bits(tmp_path / "alone", name) for name in ("plain", "guarded")
    ]
    assert [each["scores"] for each in summary(tmp_path / "run")["workers"]] == [
        each["scores"] for each in alone["workers"]
    ]


def test_a_liar_can_only_force_the_guarded_model(tmp_path):
    result = run(JOB | {"attack": {"name": "reverse", "start": 40}, "steps": 44}, tmp_path)
    assert (result["chosen"], result["vetoed_by"], result["gained_by"]) == ("guarded", [1, 2, 3], [0, 4])
    assert bits(tmp_path) == bits(tmp_path, "guarded")


def test_a_plain_model_that_has_clearly_lost_costs_no_more_work(tmp_path):
    result = run(JOB | {"attack": "reverse", "eval_every": 2, "steps": 10}, tmp_path)
    # Its loss is lowest at step 2, and has two evaluations to recover.
    assert (result["status"], result["chosen"], result["plain_ended_at"]) == ("finished", "guarded", 6)
    one_model = 5 * 4 * 4  # five workers get four numbers
    assert [record["bytes_sent"] for record in metrics(tmp_path)] == [2 * one_model] * 6 + [one_model] * 4


def test_a_plain_model_that_diverges_ends_no_run_and_blames_no_honest_site(tmp_path):
    result = run(JOB | {"attack": "reverse", "eval_every": 0}, tmp_path)
    assert (result["status"], result["chosen"]) == ("finished", "guarded")
    assert "diverged" in result["chosen_since"] and result["plain_ended_at"] < 60
    with pytest.raises(QuorumError, match="plain.safetensors is of no use"):
        load(tmp_path / "plain.safetensors")
    assert [each["rejected"] for each in result["workers"]] == [0] * 5 and not events(tmp_path, "rejected")


def test_an_attack_that_knows_the_vote_gets_a_model_past_it_that_is_nearly_as_good(tmp_path):
    attack = {"name": "sway", "z": 0.3, "period": 1, "margin": 0.3, "spare_guarded": True}
    honest = run(JOB | {"attack": attack}, tmp_path)["workers"][1:4]
    assert summary(tmp_path)["chosen"] == "plain"
    ratios = [each["plain_scores"]["test_loss"] / each["guarded_scores"]["test_loss"] for each in honest]
    assert 1 < max(ratios) < 1.5


def test_a_site_that_is_away_keeps_its_ballot_and_an_evicted_one_does_not(tmp_path):
    """Site 0 sends nothing wrong before it leaves, but vetoes."""
    job = JOB | {"attack": {"name": "crash", "start": 50}, "eval_every": 20}
    with patch("quorumsgd.launch.build_worker.forged_report", _veto):
        result = run(job, tmp_path)
        assert (result["chosen"], result["vetoed_by"], result["workers"][0]["scored_at"]) == ("guarded", [0], 40)
        write_eviction(tmp_path, 0)
        assert run(job | {"steps": 61}, tmp_path, resume=True)["chosen"] == "plain"


def _veto(campaign, rules, report, step):
    return claim_for("guarded", rules)


def _garbling(ranks):
    honest = Examiner.__call__

    def answer(self, request):
        if request.step and next(calls) % 5 in ranks:
            return Message(request.op, request.step, values={REPORT: '{"scores": 1}'})
        return honest(self, request)

    calls = iter(range(1000))
    return patch.object(Examiner, "__call__", answer)


def test_a_malformed_report_counts_as_none(tmp_path, caplog):
    with _garbling({0}):
        result = run(JOB, tmp_path)
    assert result["chosen"] == "plain" and result["workers"][0]["scored_at"] == 0
    assert "worker 0 has not scored the model of step 60: what it sent is no report" in caplog.text


def test_a_run_whose_sites_cannot_score_halts_and_loses_nothing(unattacked, tmp_path):
    with _garbling({0, 1}), pytest.raises(Halted, match="only 3 sites have scored the model of step 60"):
        run(JOB, tmp_path)
    result = run(JOB, tmp_path, resume=True)
    assert result["model_sha256"] == summary(unattacked)["model_sha256"]
    assert [record["step"] for record in metrics(tmp_path)] == list(range(1, 61))
    assert metrics(tmp_path)[-1]["test_loss"] == result["test_loss"]


@pytest.mark.parametrize(
    ("keys", "reason"), [({"method": "sam"}, "method sam cannot"), ({"servers": 2}, "several servers")], ids=str
)
def test_where_there_can_be_no_vote_the_guarded_model_trains_alone(keys, reason, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "quorumsgd"):
        result = run(JOB | keys | {"steps": 2}, tmp_path)
    assert result["defence"] == "rule" and "chosen" not in result
    assert "rule guarded" in caplog.text and f"There is no vote, since {reason}" in caplog.text


def test_status_and_the_report_give_each_sites_scores(unattacked, capsys):
    loss = summary(unattacked)["workers"][4]["scores"]["test_loss"]
    assert main(["status", str(unattacked)]) == 0
    printed = capsys.readouterr().out
    assert f"worker 4: ended; test_loss {loss:.4g}, gains from the plain model" in printed
    assert "the plain model is chosen, since" in printed
    assert main(["status", str(unattacked), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["workers"][4]["scores"] == {"test_loss": loss}
    assert main(["report", str(unattacked)]) == 0
    page = (unattacked / "report.html").read_text()
    assert "plain: test_loss" in page and f"{loss:.4g}" in page


def test_a_checkpoint_gives_the_model_that_was_chosen(unattacked, capsys):
    assert main(["evaluate", str(unattacked), "--step", "60", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test_loss"] == pytest.approx(summary(unattacked)["test_loss"])


@pytest.mark.parametrize(("highest", "is_hidden"), [(0.5, False), (4.0, True)])
def test_the_closing_lines_say_if_the_mean_hides_a_site(highest, is_hidden):
    workers = [{"rank": rank, "scores": {"test_loss": loss}} for rank, loss in enumerate([0.2, highest, 0.3])]
    text = worst_site_text({"test_loss": 0.3, "workers": workers})
    assert text.startswith(f"site 1 has the highest test_loss, {highest:g}") and ("far worse" in text) == is_hidden
