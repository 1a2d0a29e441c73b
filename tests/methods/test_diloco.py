"""DiLoCo on paper, against plain PyTorch, and with a site that is slow."""

import copy
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.methods import diloco
from quorumsgd.plan.prepare import prepare
from tests.commands import events, metrics, summary
from tests.methods.jobs import Point, centred_at, path
from tests.runs.training import JOB, trained


def test_two_rounds_towards_two_centres(tmp_path):
    # The mean centre is 2. The inner momenta are -2 and -2.8, so the row is -0.48 and the step 0.7 · 1.9 · 0.48.
    # They go on as -2.7616 and -2.46624. The row is -0.522784, and the outer momentum -0.954784.
    method = {"name": "diloco", "local_steps": 2, "inner": {"name": "sgd", "lr": 0.1, "momentum": 0.5}}
    expected = [0.6384, 0.6384 + 0.7 * (0.522784 + 0.9 * 0.954784)]
    assert path(tmp_path, 2, model=lambda: Point(0), data=centred_at(1, 3), method=method) == pytest.approx(expected)


def test_it_is_adamw_on_each_worker_and_the_optimizer_on_their_mean_change(tmp_path):
    method = {"name": "diloco", "local_steps": 3, "inner": {"name": "adamw", "lr": 0.01}, "inner_clip_grad_norm": 0.1}
    keys = {"method": method, "rule": "average", "workers": 2, "steps": 3, "optimizer": {"lr": 0.5, "momentum": 0.8}}
    plan = prepare(load_config(JOB | keys))
    model, *sites = (copy.deepcopy(plan.learner.model) for _ in range(3))
    outer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.8, nesterov=True)
    inner = [torch.optim.AdamW(site.parameters(), lr=0.01) for site in sites]
    for step in range(3):
        for rank, site in enumerate(sites):
            site.load_state_dict(model.state_dict())
            for inputs, labels in map(plan.shard(rank).batch, range(3 * step, 3 * step + 3)):
                inner[rank].zero_grad()
                nn.functional.cross_entropy(site(inputs), labels).backward()
                nn.utils.clip_grad_norm_(site.parameters(), 0.1)
                inner[rank].step()
        for own, first, second in zip(*(each.parameters() for each in (model, *sites)), strict=True):
            own.grad = (own - (first + second) / 2).detach()
        outer.step()
    torch.testing.assert_close(trained(tmp_path, **keys)[1], dict(model.state_dict()), rtol=0, atol=1e-5)


def give_worker_1_a_clock_of_eight_seconds_a_step():
    handle = diloco.DiLoCo.handle

    def on_own_clock(self, site, request, state):
        diloco.time = SimpleNamespace(monotonic=count(0, 8.0 if site.rank == 1 else 4.0).__next__)
        return handle(self, site, request, state)

    diloco.DiLoCo.handle = on_own_clock


def test_a_site_that_is_half_as_fast_sends_the_steps_that_it_has_time_for(commands, tmp_path):
    job, out = (
        {"method": {"name": "diloco", "local_steps": 10, "cut_short": True}, "workers": 3, "steps": 2, "deadline": 84},
        tmp_path / "out",
    )
    prelude = give_worker_1_a_clock_of_eight_seconds_a_step
    command = commands.start("run", commands.config(**job), "--out", out, prelude=prelude).succeeds()
    assert [record["replies"] for record in metrics(out)] == [3, 3] and summary(out)["status"] == "finished"
    cut_short = {(each["worker"], each["detail"]) for each in events(out, "slow") if "local steps" in each["detail"]}
    assert cut_short == {(1, "it had time for only 5 of its local steps")} and "Raise deadline" in command.output
    assert [worker["cut_short"] for worker in summary(out)["workers"]] == [0, 2, 0]
    assert "worker 1 cut 2 rounds short" in command.output


def test_by_default_a_slow_site_makes_all_its_steps(commands, tmp_path):
    job = {"method": {"name": "diloco", "local_steps": 10}, "workers": 3, "steps": 2}
    prelude = give_worker_1_a_clock_of_eight_seconds_a_step
    commands.start("run", commands.config(**job), "--out", "out", prelude=prelude).succeeds()
    assert summary(tmp_path / "out")["model_sha256"] == run(job | {"transport": "inprocess"})["model_sha256"]


def test_in_one_process_no_clock_decides_the_result():
    job = JOB | {"method": {"name": "diloco", "local_steps": 5, "cut_short": True}, "steps": 2}
    assert run(job | {"deadline": 1e-6})["model_sha256"] == run(job)["model_sha256"]


@pytest.mark.parametrize(("codec", "warns"), [("top_k", True), ("int4", False)])
def test_the_outer_momentum_draws_a_warning_with_a_sparse_codec(caplog, codec, warns):
    prepare(load_config({"method": "diloco", "compress": codec}))
    assert ("may blow up" in caplog.text) == warns


def with_a_source():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    model.name_or_path = "some/checkpoint"  # as Hugging Face marks a pretrained model
    return model


def test_the_inner_optimizer_fine_tunes_a_pretrained_model():
    new, pretrained = (prepare(load_config({"method": "diloco"} | keys)) for keys in ({}, {"model": with_a_source}))
    inners = [plan.config.method.options["inner"] for plan in (new, pretrained)]
    assert [(inner["name"], inner.get("lr", 1e-3)) for inner in inners] == [("adamw", 1e-3), ("adamw", 5e-5)]
