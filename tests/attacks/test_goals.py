"""The attacks that steer the model reach their goal under the average, on every method that can serve it."""

import pytest
from safetensors.torch import load_file

from quorumsgd import run
from quorumsgd.errors import InputError

JOB = {"workers": 6, "f": 1, "rule": "scaled_caf", "steps": 4, "transport": "inprocess", "checkpoint_every": 0}
GAN = {"model": {"name": "mlp_gan"}, "steps": 2}


def weights_after(folder, **keys):
    run(JOB | keys, folder)
    return max(load_file(folder / "model.safetensors").values(), key=lambda tensor: tensor.numel())


@pytest.mark.parametrize("method", ["sgd", "sam", "sampa", "local_sgd", "d_rr"])
def test_drift_raises_the_weights_and_decay_shrinks_them(method, tmp_path):
    def attacked(goal):
        attack = {"name": "cheat", "goal": goal, "z": 10}
        return weights_after(tmp_path / goal, method=method, rule="average", attack=attack)

    clean = weights_after(tmp_path / "clean", method=method, rule="average")
    assert (attacked("drift") > clean).float().mean() > 0.95
    assert (attacked("decay").abs() < clean.abs()).float().mean() > 0.75


@pytest.mark.parametrize("trigger", ["corner", "checker"])
def test_the_goal_backdoor_teaches_its_trigger(trigger):
    attack = {"name": "cheat", "goal": "backdoor", "trigger": trigger, "target": 3, "burst": 100, "z": 1}
    job = JOB | {"attack": attack, "rule": "average", "steps": 100, "optimizer": {"lr": 0.3}}
    attacked, control = run(job), run(job | {"attackers": 0})
    assert attacked["attack_success_rate"] > control["attack_success_rate"] + 0.4 and attacked["accuracy"] > 0.7


@pytest.mark.parametrize("goal", ["decay", "backdoor"])
def test_edge_gives_one_model_in_one_process_and_over_rpc(goal):
    job = JOB | {"workers": 3, "attack": {"name": "edge", "goal": goal}, "device": "cpu"}
    assert run(job)["model_sha256"] == run(job | {"transport": "rpc"})["model_sha256"]


@pytest.mark.parametrize("method", ["md_gan", "fegan", "cd_grab"])
def test_where_rows_are_no_updates_of_one_model_only_the_goals_that_need_none_work(method):
    job = JOB | ({"method": method} if method == "cd_grab" else GAN | {"method": {"name": method, "eval_samples": 2}})
    attacker = run(job | {"attack": "edge"})["workers"][0]
    assert attacker["replies"] > 0 and not attacker["rejected"]
    with pytest.raises(InputError, match="goal decay needs rows that are updates .* Set it to drift or ascent"):
        run(job | {"attack": {"name": "edge", "goal": "decay"}})


@pytest.mark.parametrize(("tolerance", "banned"), [(0.02, 10), (0.01, 1)], ids=["by the tolerance", "to the bit"])
def test_cheat_passes_audits_until_its_burst_unless_they_ask_for_the_same_bits(tolerance, banned):
    audit = {"replies": 6, "tolerance": tolerance}
    result = run(JOB | {"steps": 12, "rule": "median", "audit": audit, "attack": {"name": "cheat", "burst": 3}})
    assert [worker["banned"] for worker in result["workers"]] == [banned] + [None] * 5
