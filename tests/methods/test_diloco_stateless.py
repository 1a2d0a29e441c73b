"""DiLoCo on workers that keep no state: the shared second moment, and the inner optimizer's schedule."""

import copy
import math

import pytest
import torch
from torch import nn

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.methods.base import Site
from quorumsgd.methods.diloco import DiLoCo
from quorumsgd.methods.second_moment import SECOND_MOMENT, moment_length, next_moment
from quorumsgd.plan.prepare import prepare
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.verify import spot_checks
from quorumsgd.task import Form, Task
from quorumsgd.worker.worker import Worker
from tests.commands import events
from tests.methods.jobs import Point, centred_at, path
from tests.runs.training import JOB, trained

SMALL = JOB | {"model": {"hidden": 8}, "batch": 4, "steps": 4}


def diloco(**options):
    return {"method": {"name": "diloco", "local_steps": 3, **options}}


def sha(job, *folder, **flags):
    return run(job, *folder, **flags)["model_sha256"]


def median(tensors):
    return torch.stack(tensors).median(0).values


def root_mean_square(tensors):
    return torch.stack(tensors).square().mean(0).sqrt()


def factors(square):
    if square.ndim == 1:
        return square.mean()[None].sqrt()
    return torch.cat([square.mean(1), square.mean(0)]).sqrt()


def expanded(roots, like):
    squares = roots.bfloat16().float() ** 2
    if like.ndim == 1:
        return squares.expand_as(like).clone()
    rows, columns = squares[: len(like)], squares[len(like) :]
    return rows[:, None] * columns[None] / columns.mean()


@pytest.mark.parametrize("rule", ["auto", "median"])
def test_it_is_adamw_from_the_factored_moments_of_the_last_round(tmp_path, rule):
    inner = {"name": "adamw", "lr": 0.01, "betas": [0.8, 0.9], "no_decay": "bias"}  # which reorders torch's state
    keys = SMALL | diloco(inner=inner, inner_schedule="cosine")
    keys |= {"workers": 3, "f": 1, "rule": rule, "audit": 1, "optimizer": {"lr": 0.5, "momentum": 0.8}}
    plan = prepare(load_config(keys))
    model, shared = copy.deepcopy(plan.learner.model), None
    outer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.8, nesterov=True)
    for done in (0, 3, 6, 9):
        ends, moments = [], []
        for shard in map(plan.shard, range(3)):
            site = copy.deepcopy(model)
            groups = [{"params": [each], "weight_decay": 0.01 * (each.ndim > 1)} for each in site.parameters()]
            adam = torch.optim.AdamW(groups, betas=(0.8, 0.9))
            for each, roots in zip(site.parameters(), shared or (), strict=False):
                start = {"step": torch.tensor(float(done)), "exp_avg": torch.zeros_like(each)}
                adam.state[each] = start | {"exp_avg_sq": expanded(roots, each)}
            for number in range(done, done + 3):  # a round's gradients weigh 1, then 0.8 : 1, then 0.64 : 0.8 : 1
                for group in adam.param_groups:
                    group["lr"] = 0.01 * (1 + math.cos(math.pi * number / 12)) / 2
                    group["betas"] = [0, 0.8 / 1.8, 1.44 / 2.44][number - done] if shared else 0.8, 0.9
                inputs, labels = shard.batch(number)
                adam.zero_grad()
                nn.functional.cross_entropy(site(inputs), labels).backward()
                adam.step()
            ends.append(list(site.parameters()))
            moments.append([factors(adam.state[each]["exp_avg_sq"]) for each in site.parameters()])
        for own, *theirs in zip(model.parameters(), *ends, strict=True):
            own.grad = (own - (sum(theirs) / 3 if rule == "auto" else median(theirs))).detach()
        outer.step()
        combine = root_mean_square if shared and rule == "auto" else median
        proposed = [combine(three) for three in zip(*moments, strict=True)]
        if shared:
            proposed = [new.clamp(old / 2, 2 * old + 1e-8) for new, old in zip(proposed, shared, strict=True)]
        shared = proposed
    torch.testing.assert_close(trained(tmp_path, **keys)[1], dict(model.state_dict()), rtol=0, atol=1e-4)


def test_an_optimizer_without_a_second_moment_starts_anew_in_each_round(tmp_path):
    # From a distance d to the mean centre 2, the momenta are d and 1.4 d, so a round covers 0.24 d.
    keys = diloco(local_steps=2, inner={"name": "sgd", "lr": 0.1, "momentum": 0.5}, keep_inner_state=False)
    keys |= {"model": lambda: Point(0), "data": centred_at(1, 3), "optimizer": {"name": "sgd", "lr": 1}}
    assert path(tmp_path, 2, **keys) == pytest.approx([0.48, 0.48 + 0.24 * 1.52])


@pytest.mark.parametrize(
    ("keys", "is_kept"),
    [
        ({}, False),
        ({"f": 0}, False),
        ({"audit": False}, True),
        ({"rule": "median"}, True),
        ({"rule": "median", "audit": 1}, False),
        ({"format": 1}, True),
    ],
)
def test_workers_keep_the_inner_state_unless_their_replies_must_be_repeatable(keys, is_kept):
    plan = prepare(load_config(SMALL | diloco() | {"f": 1} | keys))
    assert plan.config.method.options["keep_inner_state"] is is_kept


@pytest.mark.parametrize(
    ("inner", "is_shared"),
    [
        *[(name, True) for name in ("adam", "nadam", "radam")],
        ({"name": "adamw", "amsgrad": True}, True),
        ({"name": "rmsprop", "momentum": 0.5, "centered": True}, True),
        ("adagrad", False),
        ({"name": "sgd", "momentum": 0.9}, False),
    ],
)
def test_a_reply_follows_from_its_task_alone(inner, is_shared):
    plan = prepare(load_config(SMALL | diloco(inner=inner, keep_inner_state=False)))
    used, new = (Site(plan.job, 0, plan.learner.copy(plan.learner.device), plan.shard(0)) for _ in range(2))
    model, state = plan.learner.snapshot(), {}
    first = plan.method.handle(used, Task("train", 1, 0, model), state).tensors
    assert state == {} and (SECOND_MOMENT in first) == is_shared
    task = Task("train", 2, 0, model | {name: each for name, each in first.items() if name == SECOND_MOMENT})
    one, other = (plan.method.handle(site, task, {}).tensors for site in (used, new))
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert {name: len(each) for name, each in one.items()} == plan.spec.forms["train"].lengths


class Shapes(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(), (0,), (10,), (10, 1, 8, 8), (1, 2, 5)]
        self.scale, self.empty, self.bias, self.kernel, self.places = (nn.Parameter(torch.rand(s)) for s in shapes)
        self.unused = nn.Linear(3, 2, bias=False)

    def forward(self, images):
        return self.scale * images.flatten(1) @ self.kernel.flatten(1).T + self.bias + self.places.flatten()


def test_the_moment_has_a_number_for_each_row_and_column_and_one_for_a_vector():
    job = SMALL | diloco(keep_inner_state=False) | {"model": Shapes}
    assert moment_length(prepare(load_config(job)).learner) == 1 + 0 + 1 + (10 + 64) + (2 + 5) + (2 + 3)
    assert run(job)["status"] == "finished"


@pytest.mark.parametrize("is_plain_mean", [True, False])
def test_a_round_moves_each_number_by_a_factor_of_two_at_most(is_plain_mean):
    last, proposed = torch.tensor([1.0, 1, 1, 0]), torch.tensor([[1.5, 1e30, 0, 1]] * 2)
    replies = Gathered(Form(), {SECOND_MOMENT: proposed}, values={0: {}, 1: {}})
    assert next_moment(last, replies, is_plain_mean).tolist() == pytest.approx([1.5, 2, 0.5, 1e-8], abs=0, rel=1e-6)


def lie_about_the_moment(monkeypatch, shards, steps):
    handle = DiLoCo.handle

    def lying(self, site, task, state):
        result = handle(self, site, task, state)
        if task.shard in shards and task.step in steps:
            result.tensors[SECOND_MOMENT].mul_(1e12)
        return result

    monkeypatch.setattr(DiLoCo, "handle", lying)


@pytest.mark.parametrize(
    ("rule", "shards", "steps"), [("median", range(2), range(99)), ("average", range(5), [3])], ids=["steady", "once"]
)
def test_unaudited_lies_about_the_moment_do_not_wreck_a_run(monkeypatch, rule, shards, steps):
    job = JOB | diloco(inner={"name": "adamw", "lr": 0.01}, keep_inner_state=False) | {"rule": rule, "steps": 20}
    clean = run(job)
    lie_about_the_moment(monkeypatch, shards, steps)
    attacked = run(job)
    assert attacked["model_sha256"] != clean["model_sha256"]
    assert attacked["accuracy"] > clean["accuracy"] - 0.03 > 0.8


@pytest.mark.parametrize("compress", ["none", "int4"])
@pytest.mark.parametrize("attack", ["sign_flip", {"name": "crash", "start": 2}, {"name": "spread", "start": 3}])
def test_liars_and_crashes_leave_the_clean_runs_model(attack, compress):
    job = SMALL | diloco(inner_schedule="cosine") | {"compress": compress}
    attacked = run(job | {"f": 3, "attack": attack})
    assert [worker["replies"] < job["steps"] for worker in attacked["workers"]] == [True] * 3 + [False] * 2
    assert attacked["model_sha256"] == sha(job)


def test_a_lie_about_the_moment_alone_is_found_and_undone(monkeypatch, tmp_path):
    job = SMALL | diloco(local_steps=2) | {"f": 1, "steps": 16}
    clean, answer = sha(job), Worker.handle

    def lying(self, server, request):
        reply = answer(self, server, request)
        if self.rank == 0 and request.op == "train" and request.step >= 2:
            reply.tensors[SECOND_MOMENT].mul_(1.1)
        return reply

    monkeypatch.setattr(Worker, "handle", lying)
    monkeypatch.setattr(spot_checks, "chance_of_audit", lambda *_: 0)  # so that only the last steps find it
    attacked = run(job, tmp_path)
    assert [worker["banned"] is not None for worker in attacked["workers"]] == [True, False, False, False, False]
    assert events(tmp_path, "undone") and attacked["model_sha256"] == clean


def test_the_trusted_update_of_fltrust_starts_from_the_shared_moment(monkeypatch):
    handle, seen = DiLoCo.handle, {}

    def noting(self, site, task, state):
        seen[task.step, site.rank] = task.tensors.get(SECOND_MOMENT)
        return handle(self, site, task, state)

    monkeypatch.setattr(DiLoCo, "handle", noting)
    run(SMALL | diloco(keep_inner_state=False) | {"rule": "fltrust", "f": 1})
    for step in (2, 3, 4):
        assert seen[step, SMALL["workers"]].bfloat16().equal(seen[step, 0])


def test_the_inner_schedule_counts_the_local_steps_of_the_whole_run(tmp_path):
    # The rates are 0.4, 0.3, 0.2 and 0.1, and each takes that share off the distance to the centre 2.
    keys = diloco(local_steps=2, inner={"name": "sgd", "lr": 0.4}, inner_schedule="linear")
    keys |= {"model": lambda: Point(0), "data": centred_at(1, 3), "optimizer": {"name": "sgd", "lr": 1}}
    assert path(tmp_path, 2, **keys)[-1] == pytest.approx(2 - 2 * 0.6 * 0.7 * 0.8 * 0.9)


def test_the_inner_schedule_may_be_one_of_torchs():
    names = ("step", "torch.optim.lr_scheduler:StepLR")
    ours, torchs = (sha(SMALL | diloco(inner_schedule={"name": name, "step_size": 4, "gamma": 0.5})) for name in names)
    assert ours == torchs != sha(SMALL | diloco())


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("cosin", "method.inner_schedule.*cosine"),
        ("step", "Set method.inner_schedule.step_size"),
        ({"warmup": -1}, "method.inner_schedule.warmup cannot be -1"),
    ],
)
def test_a_bad_inner_schedule_is_refused_before_training(schedule, message):
    with pytest.raises(InputError, match=message):
        prepare(load_config(SMALL | diloco(inner_schedule=schedule)))


def test_a_resume_may_change_the_inner_schedules_future_but_not_its_past(tmp_path):
    run(SMALL | diloco(inner_schedule="cosine", keep_inner_state=False) | {"steps": 2}, tmp_path)
    with pytest.raises(InputError, match=r"fix it with method.inner_schedule.steps"):
        run(SMALL | diloco(inner_schedule="cosine", keep_inner_state=False), tmp_path, resume=True)
    with pytest.raises(InputError, match=r"method.inner_schedule was cosine and is now linear"):
        run(SMALL | diloco(inner_schedule="linear", keep_inner_state=False), tmp_path, resume=True)
    pinned = SMALL | diloco(inner_schedule={"name": "cosine", "steps": 6}, keep_inner_state=False)
    assert sha(pinned, tmp_path, resume=True) == sha(pinned)


@pytest.mark.parametrize("compress", ["none", "int4"])
def test_a_resume_takes_up_the_shared_moment(tmp_path, compress):
    job = SMALL | diloco(keep_inner_state=False) | {"compress": compress}
    run(job | {"steps": 2}, tmp_path)
    assert sha(job, tmp_path, resume=True) == sha(job)
