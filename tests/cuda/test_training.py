"""Every built-in part trains on a GPU, and ends where it does on the CPU."""

import pytest
import torch
from safetensors.torch import load_file

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.models import zoo
from quorumsgd.plan.prepare import prepare
from quorumsgd.ps.verify.rounding_allowance import Allowance
from quorumsgd.registry import ATTACKS, MODELS, SERVER_ATTACKS
from tests.commands import summary
from tests.cuda.plugins import EVERY_RULE
from tests.methods.jobs import JOBS, TRUSTING
from tests.plain_pytorch.small_gpt import job_on
from tests.runs.training import images, small_convnet, with_batch_norm

JOB = {"workers": 5, "f": 1, "steps": 2, "transport": "inprocess"}
LEARNING = JOB | {"device": "cuda", "rule": "median", "steps": 20, "worker_momentum": 0.5, "optimizer": {"lr": 0.5}}
TOLERANCE = 0.05  # of the way that the model has moved; rounding can tip a ReLU, a sign or a search
MALFORMED = {"nan", "inf", "wrong_shape"}  # the attacks whose replies are rejected
DRAWING = {"condense", "drop", "gaussian", "random", "convnet", "cnn"}  # a real GPU draws other numbers than the CPU
METHODS = {"sgd": {}} | JOBS | TRUSTING
SMALL_MODELS = {
    "mlp": {},
    "convnet": {"loss": "nll"},
    "simplenet": {},
    "cifarnet": {},
    "cnn": {},
    "resnet18_small": {"workers": 1, "f": 0},
    "dcgan": JOBS["md_gan"] | {"model": {"name": "dcgan", "width": 2, "latent": 4}},
}


def built_in(registry):
    return [entry.name for entry in registry.entries() if entry.built_in and entry.factory.__module__ != zoo.__name__]


def rejected(result):
    return [worker["rank"] for worker in result["workers"] if worker["rejected"]]


def distance(model, other):
    return torch.cat([(model[name] - other[name]).flatten() for name in model]).norm()


@pytest.fixture
def check_training(tmp_path, monkeypatch, has_real_gpu):
    """Returns a function that trains on the GPU, and compares the model with the CPU's.

    The stand-in draws the CPU's numbers, so there a job that `draws` is compared too.
    """
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def check(job, draws=False, comparable=True, expected_rejections=()):
        result = run(job | {"device": "cuda"}, tmp_path / "gpu")
        assert (result["status"], result["steps"]) == ("finished", job["steps"])
        assert rejected(result) == list(expected_rejections)
        if not comparable or draws and has_real_gpu:
            return
        run(job | {"device": "cpu"}, tmp_path / "cpu")
        on_gpu, on_cpu = (load_file(tmp_path / device / "model.safetensors") for device in ("gpu", "cpu"))
        start = dict(prepare(load_config(job | {"device": "cpu"})).learner.model.named_parameters())
        on_gpu = {name: on_gpu[name] for name in start}
        assert distance(on_gpu, on_cpu) < TOLERANCE * distance(start, on_cpu)

    return check


@pytest.mark.parametrize("rule", [*EVERY_RULE, "zeno"])
def test_each_rule(check_training, rule):
    check_training(JOB | {"workers": 7, "rule": rule, "attack": "reverse", "validation": 0.1}, draws=rule in DRAWING)


@pytest.mark.parametrize("attack", built_in(ATTACKS))
def test_each_attack(check_training, attack):
    job = JOB | {"attack": attack, "audit": False}  # an audit would keep the attack's rows out of the model
    job |= {"model": with_batch_norm} if attack == "poison_buffers" else {}
    check_training(job, draws=attack in DRAWING, expected_rejections=[0] if attack in MALFORMED else [])


@pytest.mark.parametrize("attack", built_in(SERVER_ATTACKS))
def test_several_servers_under_each_server_attack(check_training, attack):
    check_training(JOB | {"servers": 4, "f_servers": 1, "server_attack": attack}, draws=attack in DRAWING)


@pytest.mark.parametrize(
    ("name", "audit"),
    [*((name, False) for name in METHODS), *((name, "auto") for name in METHODS if "gan" not in name)],
)
def test_each_method(check_training, name, audit):
    job = JOB | {"attack": "ipm", "audit": audit} | METHODS[name] | {"steps": 3}
    # The trusting jobs draw noise on the CPU and dropout on the device, which on the CPU is one stream.
    check_training(job, draws="gan" in name or name == "qudio", comparable=name not in TRUSTING)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_each_small_model(check_training, name):
    job = JOB | {"model": name} | SMALL_MODELS[name]
    brief = {"data": images, "batch": 4, "steps": 1, "workers": min(3, job["workers"]), "rule": "average"}
    check_training(job | brief, draws=name in DRAWING or "gan" in name)


def test_a_hugging_face_model(check_training, small):
    check_training(job_on(small, lora=2) | {"steps": 2}, draws=False)


def test_every_small_model_is_tried():
    of_methods = {load_config(job).model.name for job in METHODS.values()}
    assert set(built_in(MODELS)) == of_methods | SMALL_MODELS.keys() | {"hugging_face"}


@pytest.mark.parametrize(
    "keys",
    [{"batched": True}, {"wire": "bfloat16"}, {"accumulate": 2}, {"optimizer": {"name": "adam", "eps": 1e-4}}],
    ids=str,
)
@pytest.mark.parametrize("audit", [False, "auto"])
def test_other_ways_to_make_a_step(check_training, keys, audit):
    check_training(JOB | {"attack": "alie", "audit": audit} | keys)


@pytest.mark.parametrize("batched", [False, True])
def test_balanced_classes(check_training, batched):
    check_training(JOB | {"balance_classes": True, "split": "dirichlet", "batched": batched})


@pytest.mark.parametrize("name", ["edge", "cheat"])
@pytest.mark.parametrize("goal", ["decay", "backdoor"])
def test_goals_that_need_the_model(check_training, name, goal):
    check_training(JOB | {"attack": {"name": name, "goal": goal, "trigger": "checker"}, "rule": "average"})


@pytest.mark.parametrize("keys", [{}, {"batched": True}, {"precision": "bfloat16"}, {"transport": "rpc"}], ids=str)
def test_an_audit_bans_the_liar_and_nobody_else(keys):
    job = JOB | {"device": "cuda", "model": small_convnet, "steps": 6, "audit": 5, "attack": "sign_flip"}
    assert [worker["banned"] for worker in run(job | keys)["workers"]] == [1, None, None, None, None]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_it_learns_under_autocast(precision):
    result = run(LEARNING | {"precision": precision})
    assert result["accuracy"] > 0.7 and not rejected(result)


def test_it_learns_over_rpc_under_attack_and_a_resume_changes_nothing(commands, tmp_path):
    job = LEARNING | {"attack": "ipm", "deterministic": True}
    commands.start("run", commands.config(**job | {"transport": "rpc", "steps": 10}), "--out", "out").succeeds()
    resumed = run(job | {"transport": "rpc"}, tmp_path / "out", resume=True)
    assert resumed["accuracy"] > 0.6 and not rejected(resumed)
    assert resumed["model_sha256"] == run(job)["model_sha256"]


def test_several_servers_over_rpc(commands, tmp_path):
    job = JOB | {"device": "cuda", "workers": 3, "servers": 2, "wire": "bfloat16", "attack": "reverse"}
    job |= {"deterministic": True}
    commands.start("run", commands.config(**job | {"transport": "rpc"}), "--out", "out").succeeds()
    result = summary(tmp_path / "out")
    assert not rejected(result) and result["model_sha256"] == run(job)["model_sha256"]


@pytest.mark.parametrize(
    "keys", [{}, {"batched": True}, {"compress": "int8", "metrics": "f1", "keep_best": "f1"}], ids=str
)
def test_a_vote(check_training, keys):
    check_training(JOB | {"audit": False, "attack": "sway", "eval_every": 1} | keys)


def test_a_lie_that_has_passed_for_rounding_is_undone_after_the_ban(stand_in, monkeypatch):
    exceeded_by = Allowance.exceeded_by
    monkeypatch.setattr(
        Allowance, "exceeded_by", lambda own, *given: own.task.step > 1 and exceeded_by(own, *given) or None
    )
    job = JOB | {"device": "cuda", "audit": "auto", "steps": 3}
    attacked = run(job | {"attack": "sign_flip"})
    assert (attacked["workers"][0]["banned"], attacked["undone_steps"]) == (2, 1)
    assert attacked["model_sha256"] == run(job | {"attack": "none"})["model_sha256"]


@pytest.mark.parametrize("keys", [{"optimizer": "adam"}, {"compress": "int8"}, {"audit": False}], ids=str)
def test_shards_on_a_gpu_end_with_one_servers_model(gpu, commands, tmp_path, keys):
    job = {"workers": 3, "f": 1, "steps": 3, "device": "cuda", "model": {"hidden": 300}} | keys
    commands.start("run", commands.config(**job, shards=2), "--out", "out").succeeds(300)
    run(job | {"transport": "inprocess"}, tmp_path / "whole")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "whole")))
    assert rejected(summary(tmp_path / "out")) == []
