"""What the first releases stored is upgraded as it is read."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from quorumsgd.record.checkpoint import MANIFEST, Draft, sound_checkpoints
from quorumsgd.record.migrations import as_stored_with, first_fingerprints, option_names, upgraded_deploy_record
from quorumsgd.record.summary import read_summary

STORED = Path(__file__).parent / "stored"
SMALL = {"workers": 2, "transport": "inprocess", "batch": 8}


class Scaled(nn.Module):
    """Its buffers are 3 constants, and then the 7 statistics of its BatchNorm."""

    def __init__(self, outputs=10):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0, 2.0, 3.0]))
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.BatchNorm1d(3))
        self.head = nn.Linear(3, outputs)

    def forward(self, inputs):
        return self.head(self.layers(inputs) * self.scale)


class ScaledGan(nn.Module):
    latent = 4

    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Unflatten(1, (1, 8, 8)))
        self.discriminator = Scaled(outputs=1)


def store_as_the_first_release(config, out):
    (checkpoint,) = sound_checkpoints(out / "checkpoint")
    draft, shortened = Draft(out / "checkpoint", checkpoint.step), 0
    for part in checkpoint.parts:
        tensors = checkpoint.tensors(part)
        statistics = {name: tensor[3:] for name, tensor in tensors.items() if name.endswith("buffers")}
        shortened += len(statistics)
        draft.add(part, tensors | statistics)
    state = {key: checkpoint.state[key] for key in ("seconds", "loss", "roster", "config", "facts")}
    state["facts"] |= first_fingerprints(prepare(load_config(config)).data)
    draft.commit(state)
    manifest = checkpoint.folder / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
    return shortened


@pytest.mark.parametrize(
    ("keys", "holders"),
    [
        ({"model": Scaled}, 1),
        ({"model": ScaledGan, "method": {"name": "md_gan", "disc_steps": 1, "eval_samples": 4}}, 3),
    ],
    ids=["the server's", "each discriminator's"],
)
def test_buffers_that_were_saved_without_the_constants_resume_to_the_same_model(keys, holders, tmp_path):
    config = SMALL | keys
    run(config | {"steps": 2}, tmp_path)
    assert store_as_the_first_release(config, tmp_path) == holders
    resumed = run(config | {"steps": 4}, tmp_path, resume=True)
    assert resumed["model_sha256"] == run(config | {"steps": 4})["model_sha256"]


def test_a_first_checkpoint_is_complete_only_with_every_worker(tmp_path):
    folder = shutil.copytree(STORED / "format-1/checkpoint", tmp_path / "checkpoint")
    newest = sound_checkpoints(folder)[0]
    draft = Draft(folder, 9)
    for part in newest.parts - {"worker-1"}:
        draft.add(part, newest.tensors(part))
    draft.commit({"config": newest.state["config"]})
    manifest = folder / "step-00000009" / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
    assert [(each.step, each.is_complete) for each in sound_checkpoints(folder)] == [(9, False), (8, True)]


def test_a_first_summary_has_what_todays_says_of_each_worker():
    today = run(SMALL | {"steps": 1})["workers"][0]
    first = read_summary(STORED / "format-1")["workers"][0]
    assert today.keys() == first.keys() and first["replies"] == 8


def test_the_epsilon_of_a_stored_summary_with_seeded_noise_is_void():
    folder = STORED / "3c5b4cf/private"
    assert json.loads((folder / "summary.json").read_text())["epsilon"] > 8
    assert read_summary(folder)["epsilon"] is None


@pytest.mark.parametrize(
    ("options", "cluster"),
    [([], None), (["--clusters=north"], "north"), (["--clusters=north,south"], None), (["--clusters=all"], None)],
)
def test_a_slurm_record_without_a_cluster_gets_the_only_one_that_was_asked_for(options, cluster):
    record = {"kind": "slurm", "id": "7", "options": options}
    assert upgraded_deploy_record(record)["cluster"] == cluster
    assert upgraded_deploy_record(record | {"cluster": "east"})["cluster"] == "east"


def test_a_stored_attack_on_the_wire_is_the_same_job_unless_its_start_has_changed():
    stored = load_config({"format": 1, "attack": {"name": "stale", "start": 1, "lag": 5, "relabel": True}})

    def as_stored(**options):
        config = prepare(load_config({"format": 1, "f": 1, "attack": {"name": "stale", **options}})).config
        return as_stored_with(config, option_names(stored)).attack

    assert as_stored() == as_stored(start=1) == stored.attack != as_stored(start=2)
