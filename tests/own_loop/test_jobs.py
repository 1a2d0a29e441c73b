"""Whole jobs of sites with their own loops, in one process."""

import pytest
import torch
from safetensors.torch import load_file

from quorumsgd import load, run
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan.prepare import prepare
from tests.commands import metrics
from tests.own_loop.sites import JOB, Site, assert_same, build, fedavg, run_sites


def sites(count=3):
    return [Site(rank) for rank in range(count)]


def test_without_attackers_it_is_fedavg_with_the_buffers_also_across_a_resume(tmp_path):
    own = sites()
    run_sites(own, tmp_path, steps=2)
    summary, model = run_sites(own, tmp_path, resume=True)
    assert_same(model, fedavg(sites(), 4))
    own[1].net.load_state_dict(model)
    assert summary["workers"][1]["scores"]["test_loss"] == pytest.approx(own[1].evaluate(own[1].net.eval()).item())
    assert summary["test_loss"] < summary["initial"]["test_loss"]


def test_sites_can_weigh_by_their_sizes(tmp_path):
    def weighted(stacked):
        mean = (stacked[0] + 2 * stacked[1] + 3 * stacked[2]) / 6
        return mean if mean.ndim else mean.round()

    assert_same(run_sites(sites(), tmp_path, weigh_sites="size")[1], fedavg(sites(), 4, weighted))


def test_a_named_rule_takes_the_changes(tmp_path):
    summary, model = run_sites(sites(), tmp_path, f=1, rule="median")
    assert summary["defence"] == "rule"
    assert_same(model, fedavg(sites(), 4, lambda stacked: stacked.median(0).values))


def test_each_model_of_a_vote_trains_as_if_it_were_alone(tmp_path):
    summary, _ = run_sites(sites(), tmp_path / "vote", f=1)
    _, guarded = run_sites(sites(), tmp_path / "guarded", f=1, rule="guarded")
    assert summary["defence"] == "voted"
    assert_same(load_file(tmp_path / "vote/guarded.safetensors"), guarded)
    plain, expected = load_file(tmp_path / "vote/plain.safetensors"), fedavg(sites(), 4)
    weights = [name for name, _ in build().named_parameters()]  # the statistics are trimmed, and training ignores them
    assert_same({name: plain[name] for name in weights}, {name: expected[name] for name in weights})


def test_the_sites_veto_a_plain_model_that_a_liar_has_spoilt(tmp_path):
    liar, *honest = sites(4)
    liar.targets = -3 * liar.targets
    summary, _ = run_sites([liar, *honest], tmp_path, f=1, steps=8)
    assert (summary["chosen"], summary["vetoed_by"]) == ("guarded", [1, 2, 3])


@pytest.mark.parametrize(
    "keys",
    [
        {"compress": "int8", "f": 1},
        {"method": {"name": "own_loop", "fraction": 0.75}, "f": 1},
        {"method": {"name": "own_loop", "server_optimizer": {"momentum": 0.3}}},
        {"attack": "ipm", "f": 1},
        {"keep_best": "loss", "early_stop": 3},
    ],
    ids=str,
)
def test_it_learns_with(keys, tmp_path):
    summary, _ = run_sites(sites(4), tmp_path, steps=6, **keys)
    assert summary["status"] == "finished" and summary["test_loss"] < summary["initial"]["test_loss"] / 2
    assert {record["replies"] for record in metrics(tmp_path)} == {3 if "fraction" in str(keys) else 4}


def test_a_site_need_tell_neither_a_loss_nor_scores(tmp_path):
    own = sites()
    for site in own:
        site.train, site.evaluate = (lambda model, train=site.train: train(model) and None), None
    summary, model = run_sites(own, tmp_path)
    assert summary["loss"] is None and summary["workers"][0]["scores"] is None
    assert_same(model, fedavg(sites(), 4))


@pytest.mark.parametrize("steps", [1, 30])
def test_a_rate_that_is_far_too_high_ends_as_diverged(steps, tmp_path):
    own = sites()
    for site in own:
        site.optimizer.param_groups[0]["lr"] = 100
    assert run_sites(own, tmp_path, steps=steps)[0]["status"] == "diverged"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": "digits"}, "the job sets data, and with method own_loop each site's own code decides that"),
        ({"optimizer": {"lr": 0.01}}, "the job sets optimizer"),
        ({"epochs": 2}, "the job sets epochs"),
        ({"model": "mlp"}, "model mlp takes input_shape from the job's data"),
        ({"model": {"name": "torch.nn:LazyLinear", "out_features": 2}}, "has a lazy weight"),
        ({"rule": "fltrust"}, "rule fltrust needs a trusted update .*, but method is own_loop"),
        ({"audit": 1}, "audit needs replies that the server can recompute, but method is own_loop"),
        ({"keep_best": "dice"}, "Set it to loss or accuracy"),
    ],
)
def test_a_job_that_cannot_work_is_refused(keys, message):
    job = {key: value for key, value in JOB.items() if key != "steps"}
    with pytest.raises(InputError, match=message):
        prepare(load_config(job | keys))


def test_run_says_how_to_start_such_a_job():
    with pytest.raises(InputError, match="Start `quorumsgd server` with this job, and call quorumsgd.join"):
        run(JOB | {"transport": "inprocess"})


def test_the_runs_model_can_be_loaded_and_started_from(tmp_path):
    _, model = run_sites(sites(), tmp_path, steps=1)
    net, inputs = build().eval(), Site(0).inputs
    net.load_state_dict(model)
    assert load(tmp_path).predict(inputs).ravel() == pytest.approx(net(inputs).detach().numpy().ravel())
    plan = prepare(load_config(JOB | {"start_from": tmp_path / "model.safetensors"}))
    assert torch.equal(plan.learner.model[0].weight, model["0.weight"])
