"""Rules and attacks of the user's own, among them those that docs/how-to/extending.md prints."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from tests.commands import summary

JOB = {"workers": 5, "f": 2, "steps": 6, "transport": "inprocess", "device": "cpu", "checkpoint_every": 0}
PAGE = (Path(__file__).parents[2] / "docs/how-to/extending.md").read_text().partition("### What a rule may know")[2]
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def printed(tmp_path):
    """The path of a file with the page's code."""
    (tmp_path / "printed.py").write_text("\n\n".join(["import torch", "import quorumsgd", *BLOCKS]))
    return tmp_path / "printed.py"


@pytest.mark.parametrize("name", ["foolsgold", "zeno"])
def test_the_printed_rules_are_short_and_give_the_built_in_ones_model(printed, tmp_path, name):
    assert all(block.count("\n") < 20 for block in BLOCKS)
    job = JOB | {"attack": "ipm", "split": "dirichlet", "validation": 0.1}
    for folder, rule in (("printed", f"{printed}:{name}"), ("built in", name), ("mean", "average")):
        run(job | {"rule": rule}, tmp_path / folder)
    own, built_in, mean = (load_file(tmp_path / each / "model.safetensors") for each in ("printed", "built in", "mean"))
    torch.testing.assert_close(own, built_in, rtol=0, atol=1e-5)
    assert max((own[key] - mean[key]).abs().max() for key in own) > 1e-3


def test_the_printed_data_attack_plants_its_backdoor(printed):
    job = JOB | {"attack": f"{printed}:stripe", "rule": "average", "steps": 80, "optimizer": {"lr": 0.3}}
    attacked, control = run(job), run(job | {"attackers": 0})
    assert attacked["attack_success_rate"] > 0.9 > 0.3 > control["attack_success_rate"] and attacked["accuracy"] > 0.8


def test_stateful_plugins_give_one_model_in_one_process_over_rpc_and_after_a_resume(commands, printed, tmp_path):
    own = [f"{printed}:probing", "optimal_alie", {"name": f"{printed}:stripe", "start": 2, "every": 2}, "poisonedfl"]
    job = JOB | {"workers": 6, "attackers": 4, "rule": f"{printed}:normalised+{printed}:foolsgold", "attack": own}
    commands.start("run", commands.config(**job | {"transport": "rpc", "steps": 3}), "--out", "out").succeeds()
    resumed = commands.start("run", "--out", "out", "--resume", "--set", "steps=6")
    whole = run(job)
    assert "remembers outside" not in resumed.succeeds().output
    assert summary(tmp_path / "out")["model_sha256"] == whole["model_sha256"]
    assert [each["weight"] for each in summary(tmp_path / "out")["workers"]] == [w["weight"] for w in whole["workers"]]
    saved = load_file(tmp_path / "out/checkpoint/step-00000006/worker-0.safetensors")
    assert saved["state.attack.grad.row.strength"] != 1


def forgetful():
    centre = [0]

    def rule(rows):
        centre[0] = centre[0] + (rows - centre[0]).clamp(-0.001, 0.001).mean(dim=0)
        return centre[0]

    return rule


def test_a_rule_that_remembers_outside_its_state_is_named(tmp_path, caplog):
    with pytest.raises(QuorumError, match="remembers its calls outside its state"):
        run(JOB | {"rule": forgetful(), "attack": "optimal_ipm"})
    rule = forgetful()
    run(JOB | {"rule": rule}, tmp_path)
    assert "remembers" not in caplog.text
    run(JOB | {"rule": rule, "steps": 7}, tmp_path, resume=True)
    assert "remembers outside its state, and the resume has lost that" in caplog.text


def test_a_rule_sees_the_layers_the_parameters_and_the_loss_after_a_step():
    seen = {}

    def rule(rows, layers, parameters, loss_after, step):
        seen.update(layers=layers, parameters=parameters, vector=rows[0], loss=loss_after(rows[0]), step=step)
        return rows[0]

    job = JOB | {"rule": rule, "validation": 0.2, "steps": 1, "model": {"hidden": 3}, "optimizer": {"lr": 5}}
    result, plan = run(job), prepare(load_config(job))
    assert [(at.start, at.stop) for at in seen["layers"].values()] == [(0, 192), (192, 195), (195, 225), (225, 235)]
    model = plan.learner.model
    assert list(seen["layers"]) == [name for name, _ in model.named_parameters()] and seen["step"] == 1
    assert torch.equal(seen["parameters"], nn.utils.parameters_to_vector(model.parameters()))
    nn.utils.vector_to_parameters(seen["parameters"] - 5 * seen["vector"], model.parameters())
    images, labels = plan.data.train.batch(plan.validation)
    assert seen["loss"] == pytest.approx(nn.functional.cross_entropy(model(images), labels).item())
    assert seen["loss"] == pytest.approx(result["validation_loss"])


def test_the_defence_gives_what_the_server_then_computes(tmp_path):
    foreseen, points = [], []

    def attack(honest, attackers, defence, parameters):
        foreseen.append(defence(torch.cat([-honest[:1].expand(attackers, -1), honest])))
        points.append(parameters)
        return -honest[0]

    run(JOB | {"rule": "centered_clipping", "attack": attack})
    torch.testing.assert_close(-torch.stack(points).diff(dim=0), 0.1 * torch.stack(foreseen[:-1]), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda targets: targets, "has no parameter inputs"),
        (lambda inputs, targets, state: (inputs, targets), "and also state"),
        (lambda inputs, targets: inputs, r"returned a Tensor. Make it return \(inputs, targets\)"),
        (lambda inputs, targets: (inputs[1:], targets[1:]), "Keep their form"),
        (lambda gradient, state: state.update(all=torch.ones(2**21)) or gradient, "has grown to 8,388,608 bytes"),
    ],
)
def test_a_slip_in_an_attack_ends_the_run(attack, message):
    with pytest.raises(QuorumError, match=message):
        run(JOB | {"attack": attack})


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"rule": lambda rows, state=None: rows[0]}, "gives `state` a default"),
        ({"attack": lambda gradient, state=None: gradient}, "gives `state` a default"),
        ({"attack": lambda honest: honest.mean(dim=0, keepdim=True)}, "returned the shape (1, 1810), not (1810,)"),
        (
            {"rule": {"name": "fldetector", "start": 4}, "attack": "gaussian"},
            "the rule has flagged workers 0, 1 at step",
        ),
    ],
)
def test_what_would_mislead_is_warned_of(keys, warning, caplog):
    run(JOB | keys)
    assert warning in caplog.text
