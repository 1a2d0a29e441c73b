"""A change anywhere in the data changes its fingerprint, and nothing else does."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from quorumsgd import QuorumError, run
from quorumsgd.data import fingerprint, image_files
from quorumsgd.data.texts.corpus import Runs
from quorumsgd.data.texts.samples import Documents
from quorumsgd.plan.identity import contents
from quorumsgd.record.migrations import first_fingerprints
from tests.data.files import plan, write_classes, write_image
from tests.runs.jobs import start_server, start_workers

INPUTS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(300) % 2
JOB = {"workers": 2, "transport": "inprocess", "steps": 2}


class Points(Dataset):
    def __init__(self, inputs, noise=lambda: 0.0):
        self.inputs, self.noise = inputs, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise(), LABELS[index]


class Flow(IterableDataset):
    def __init__(self, inputs):
        self.inputs = inputs

    def __iter__(self):
        return zip(self.inputs, LABELS, strict=True)


def seeded_noise():
    return torch.randn(()) + np.random.normal() + random.random()


FORMS = {
    "tensors": lambda inputs: TensorDataset(inputs, LABELS),
    "subset": lambda inputs: Subset(Subset(TensorDataset(inputs, LABELS), range(1, 300)), range(250)),
    "data set": Points,
    "augmented": lambda inputs: Points(inputs, seeded_noise),
    "list": lambda inputs: list(zip(inputs.numpy(), LABELS.tolist(), strict=True)),
    "stream": Flow,
}


def changed(row, by=1.0):
    inputs = INPUTS.clone()
    inputs[row, 2] += by
    return inputs


def digests(data):
    facts = contents(plan(data))
    return facts["training data"], facts["test data"]


@pytest.mark.parametrize("form", FORMS)
def test_one_changed_input_of_the_users_data_shows(form):
    make = FORMS[form]
    before = digests((make(INPUTS), make(INPUTS)))
    assert digests((make(INPUTS.clone()), make(INPUTS.clone()))) == before
    train, test = digests((make(changed(101)), make(INPUTS)))
    assert train != before[0] and test == before[1]
    train, test = digests((make(INPUTS), make(changed(101))))
    assert train == before[0] and test != before[1]


def test_a_data_set_that_another_cpu_rounds_otherwise_is_the_same():
    assert digests(Points(INPUTS.nextafter(INPUTS + 1))) == digests(Points(INPUTS))


def test_a_data_set_with_a_generator_of_its_own_can_still_be_resumed(caplog):
    one, other = (digests(Points(INPUTS, np.random.default_rng(seed).normal)) for seed in (1, 2))
    assert one == other and "gives other samples each time" in caplog.text


@pytest.mark.parametrize("kind", ["npz", "csv"])
def test_every_row_of_a_file_counts(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "BYTES_AT_ONCE", 1000)

    def of(inputs):
        path = tmp_path / f"points.{kind}"
        if kind == "npz":
            np.savez(path, x=inputs, y=LABELS)
        else:
            np.savetxt(path, np.c_[inputs, LABELS], delimiter=",", header="a,b,c,d,label", comments="")
        return digests({"name": kind, "path": path} | ({"standardise": False} if kind == "csv" else {}))

    rows = [0, 299, *random.Random(0).sample(range(1, 299), 6)]
    assert len({of(INPUTS), of(INPUTS), *(of(changed(row, 1e-5)) for row in rows)}) == 1 + len(rows)


def test_every_token_of_a_text_counts():
    def of(*documents):
        return Documents(Runs.of(documents), np.zeros(len(documents), int), 0).digest()

    same = [[5, 6]] * 98
    assert len({of(*same, [1], [2, 3]), of(*same, [1], [2, 4]), of(*same, [1, 2], [3]), of(*same, [1, 0], [3])}) == 4


def test_every_image_counts_and_its_place_does_not(tmp_path, monkeypatch):
    one, other = ({"name": "image_folder", "root": tmp_path / name} for name in "ab")
    for data in (one, other):
        write_classes(data["root"], each=60)
    assert digests(one) == digests(other)
    write_image(tmp_path / "b/cat/1.png", 32)
    assert digests(one) != digests(other)
    monkeypatch.setattr(image_files, "MOST_HASHED_BYTES", 100)
    write_image(tmp_path / "b/cat/1.png", 31, size=(80, 80))
    assert digests(one | {"size": 8}) != digests(other | {"size": 8})


def test_a_resume_refuses_a_data_set_whose_inputs_were_replaced(tmp_path):
    run(JOB | {"data": Points(INPUTS)}, tmp_path)
    with pytest.raises(QuorumError, match="training data was 300 samples"):
        run(JOB | {"data": Points(-INPUTS), "steps": 4}, tmp_path, resume=True)
    assert run(JOB | {"data": Points(INPUTS), "steps": 4}, tmp_path, resume=True)["steps"] == 4


def test_a_local_resume_refuses_a_workers_own_file_that_has_changed(tmp_path):
    data = {"name": "npz", "path": tmp_path / "{rank}.npz", "test": tmp_path / "test.npz"}
    for name in (0, 1, "test"):
        np.savez(tmp_path / f"{name}.npz", x=INPUTS, y=LABELS)
    run(JOB | {"data": data}, tmp_path / "out")
    np.savez(tmp_path / "1.npz", x=changed(101), y=LABELS)
    with pytest.raises(QuorumError, match="past: the data of worker 1 was 300 samples"):
        run(JOB | {"data": data, "steps": 4}, tmp_path / "out", resume=True)


def test_a_worker_with_a_stale_copy_is_turned_away(commands, tmp_path):
    for name, inputs in (("fresh", INPUTS), ("stale", changed(101))):
        np.savez(tmp_path / f"{name}.npz", x_train=inputs, y_train=LABELS, x_test=INPUTS, y_test=LABELS)
    data = {"name": "npz", "path": "fresh.npz"}
    commands.config(workers=2, data=data, transport="grpc", keys="keys", cluster={"master": commands.addresses(1)[0]})
    commands.start("keys", "job.yaml").succeeds()
    start_server(commands)
    (stale,) = start_workers(commands, [0], "--set", "data.path=stale.npz")
    assert stale.wait() == 2 and "training data is 300 samples" in stale.output


def test_the_first_fingerprints_are_those_that_the_release_computed():
    assert first_fingerprints(plan("digits").data) == {
        "training data": "1437 samples, c37344430ca6",
        "test data": "360 samples, 11fe94f84462",
    }
    assert first_fingerprints(plan(Points(INPUTS)).data)["training data"] == "300 samples, 3a99775c254d"
