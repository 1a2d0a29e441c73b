"""Private data on one host: with and without a central test set, of every kind, and in a resume."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.launch.local import prepare_local
from quorumsgd.launch.scores import stored_scores
from quorumsgd.launch.stored_model import find_model
from quorumsgd.plan.prepare import check_for_cluster
from tests.data.files import everything, write_image
from tests.plain_pytorch.small_gpt import SENTENCES
from tests.survey.tables import data_of, job_on, some_sites, with_test


def evaluated(out, *overrides):
    return stored_scores(find_model(out, False, None), overrides)


@pytest.mark.parametrize(
    "narrowed",
    [lambda rows: rows.assign(since=500), lambda rows: rows[rows.label != "cracked"]],
    ids=["a flat column", "a class less"],
)
def test_the_sites_decide_and_not_the_central_test_file(tmp_path, narrowed):
    *frames, tested = (frame.assign(since=np.linspace(200, 800, 60)) for frame in some_sites((60,) * 4))
    job = with_test(tmp_path, job_on(tmp_path, frames) | {"optimizer": {"lr": 0.5}}, narrowed(tested))
    pd.concat(frames).to_csv(tmp_path / "pooled.csv", index=False)
    private, pooled = run(job), run(job | {"data": job["data"] | {"path": tmp_path / "pooled.csv"}})
    assert private["preprocessing"]["classes"] == ["cracked", "fine", "worn"]
    assert private["preprocessing"]["std"] == pytest.approx(pooled["preprocessing"]["std"])
    assert private["accuracy"] > max(0.85, pooled["accuracy"] - 0.05)


def test_each_site_holds_out_its_own_rows_or_has_a_test_file(tmp_path):
    frames = some_sites((50, 20, 10))
    data = data_of(job_on(tmp_path, frames, standardise=False))
    assert not data.has_test and [len(data.own_test(rank)) for rank in range(3)] == [10, 4, 2]
    trained, tested = (everything(part(1)).inputs[:, -1].tolist() for part in (data.private, data.own_test))
    assert sorted(trained + tested) == pytest.approx(sorted(frames[1].hours))
    for rank, frame in enumerate(frames):
        frame[:3].to_csv(tmp_path / f"test-{rank}.csv", index=False)
    data = data_of(job_on(tmp_path, frames, test=f"{tmp_path}/test-{{rank}}.csv"))
    assert [len(data.private(1)), len(data.own_test(1))] == [20, 3]


def test_the_scaling_leaves_out_the_held_out_rows(tmp_path):
    data = data_of(job_on(tmp_path, some_sites((50, 20, 10))))
    hours = torch.cat([everything(data.private(rank)).inputs[:, -1] for rank in range(3)])
    assert [hours.mean(), hours.std(correction=0)] == pytest.approx([0, 1], abs=1e-5)


def test_one_agreement_serves_a_resume_an_added_site_and_evaluate(tmp_path):
    frames, out = some_sites((60,) * 4), tmp_path / "out"
    first = run(job_on(tmp_path, frames[:3]) | {"steps": 30}, out)
    assert evaluated(out)["test_loss"] == pytest.approx(first["test_loss"])
    grown = job_on(tmp_path, frames) | {"steps": 60}
    assert run(grown, out, resume=True)["preprocessing"] == first["preprocessing"] != run(grown)["preprocessing"]

    for change, message in (({"label": "melted"}, "label 'melted'"), ({"hours": 1e6}, "'hours' .* is about 11,")):
        with pytest.raises(InputError, match=message):
            run(job_on(tmp_path, [*frames, frames[0].assign(**change)]) | {"steps": 61}, out, resume=True)
    with pytest.raises(InputError, match="data was csv and is now csv for a regression"):
        run(grown | {"loss": "mse"}, out, resume=True)

    (tmp_path / "site-1.csv").rename(tmp_path / "new.csv")
    with pytest.raises(InputError, match="summary.json has their scores"):
        evaluated(out)
    assert evaluated(out, f"data.test={tmp_path}/new.csv")["accuracy"] > 0.8
    (tmp_path / "new.csv").rename(tmp_path / "site-1.csv")
    (out / "agreement.json").write_text("[1")
    with pytest.raises(InputError, match="agreement.json is damaged"):
        run(grown, out, resume=True)
    (out / "agreement.json").unlink()
    with pytest.raises(InputError, match="the agreement on the data was"):
        run(grown, out, resume=True)


def test_a_run_of_format_1_goes_by_its_test_table(tmp_path):
    *frames, tested = some_sites((60,) * 4)
    job, out = with_test(tmp_path, job_on(tmp_path, frames), tested), tmp_path / "out"
    run(job | {"format": 1, "steps": 2}, out)
    (out / "agreement.json").unlink()  # that release wrote none
    notes = run(job | {"steps": 4}, out, resume=True)["preprocessing"]
    assert [notes["mean"][-1], notes["std"][-1]] == pytest.approx([tested.hours.mean(), tested.hours.std(ddof=0)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"servers": 2, "transport": "grpc", "cluster": {"master": "127.0.0.1:1"}}, "A lying site could tell each"),
        ({"method": "dp_fedavg"}, "hides each worker's data, and a survey of the sites would not"),
    ],
)
def test_where_no_survey_is_safe_the_test_file_decides_and_must_be_like_the_sites(tmp_path, keys, message):
    *frames, tested = some_sites((60,) * 4)
    job = job_on(tmp_path, frames) | keys
    with pytest.raises(InputError, match=message):
        check_for_cluster(load_config(job))
    assert data_of(with_test(tmp_path, job, tested)).notes["mean"][-1] == pytest.approx(tested.hours.mean())
    with pytest.raises(InputError, match="'hours' of .*site-0.csv is about .* from the central test file"):
        data_of(with_test(tmp_path, job, tested.assign(hours=0))).private(0)


def test_check_reads_the_files_that_this_host_has(tmp_path):
    keys = {"transport": "grpc", "cluster": {"master": "127.0.0.1:1"}, "epochs": 3}
    config = load_config(job_on(tmp_path, some_sites()) | keys)
    assert check_for_cluster(config).steps == 6  # 144 rows, and 96 in a step
    (tmp_path / "site-0.csv").unlink()
    assert check_for_cluster(config) is config
    (tmp_path / "site-1.csv").write_text("width,label\n1,fine\n,worn\n")
    with pytest.raises(InputError, match="line 3 of .*site-1.csv"):
        check_for_cluster(config)


def own_labels(rank):
    """Only site 2 has the class 2."""
    return np.arange(20) % (3 if rank == 2 else 2)


@pytest.mark.parametrize("kind", ["numbered", "named", "images", "regression"])
def test_arrays_train_without_a_central_test_file(tmp_path, kind):
    for rank in range(3):
        labels = own_labels(rank)
        inputs = np.eye(3, dtype=np.float32 if rank else np.float64)[labels]
        inputs = (255 * inputs[:, None].repeat(3, axis=1)).astype(np.uint8) if kind == "images" else inputs
        targets = {"named": np.array(list("abc"))[labels], "regression": 1000.0 * labels}.get(kind, labels)
        np.savez(tmp_path / f"{rank}.npz", x=inputs, y=targets, x_test=inputs[:3], y_test=targets[:3])
    job = {
        "workers": 3,
        "steps": 60,
        "transport": "inprocess",
        "data": {"name": "npz", "path": tmp_path / "{rank}.npz"},
    }
    if kind == "regression":
        assert run(job | {"loss": "mse"})["test_loss"] < 50**2
    else:
        assert [worker["scores"]["accuracy"] for worker in run(job | {"steps": 150})["workers"]] == [1, 1, 1]
    np.savez(tmp_path / "1.npz", x=np.ones((5, 4)), y=np.ones(5, int))
    with pytest.raises(InputError, match='but worker 1 has {"x": ."fractions", 4'):
        run(job)


def image_sites(folder, sizes, f):
    for rank, size in enumerate(sizes):
        for index, label in enumerate(own_labels(rank)[:6]):
            write_image(
                folder / f"{rank}/{'abc'[label]}/{index}.png", 100 * int(label), size, "RGB" if rank == 1 else "L"
            )
    data = {"name": "image_folder", "root": folder / "{rank}"}
    return {"workers": len(sizes), "f": f, "data": data, "transport": "inprocess"}


@pytest.mark.parametrize(
    ("sizes", "f", "shape"),
    [
        ([(12, 8)] * 3, 0, [3, 8, 12]),
        ([(12, 8), (12, 8), (6, 9)], 0, [3, 6, 6]),
        ([(12, 8), (12, 8), (1, 1)], 1, [3, 8, 12]),
        ([(12, 8), (9, 9), (1, 1)], 1, [3, 8, 8]),
    ],
)
def test_images_get_all_classes_any_colour_and_a_size_that_no_liar_sets(tmp_path, sizes, f, shape):
    data = prepare_local(load_config(image_sites(tmp_path, sizes, f))).data
    assert data.notes == {"classes": ["a", "b", "c"], "shape": shape}
    assert everything(data.own_test(2)).inputs.shape == (1, *shape) and len(data.private(2)) == 5


def test_class_folders_that_differ_only_in_case_are_refused(tmp_path):
    job = image_sites(tmp_path, [(8, 8)] * 3, 0)
    (tmp_path / "1/a").rename(tmp_path / "1/A")
    with pytest.raises(InputError, match="the sites have the classes 'A' and 'a'"):
        data_of(job)


class Pooling(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding = nn.Embedding(3, classes)

    def forward(self, tokens, mask):
        return (self.embedding(tokens) * mask[..., None]).mean(dim=1)


def records(rank: int):
    """It was written for sites alone, and each has its own length."""
    samples = [
        {"tokens": torch.full((rank + 2,), label), "mask": torch.ones(rank + 2, dtype=torch.bool), "label": label}
        for label in own_labels(rank).tolist()
    ]
    return samples, samples[:3]


def test_a_function_may_give_each_site_its_own_test_samples(caplog):
    job = {
        "workers": 3,
        "steps": 60,
        "transport": "inprocess",
        "data": records,
        "model": Pooling,
        "optimizer": {"lr": 1},
    }
    assert [worker["scores"]["accuracy"] for worker in run(job)["workers"]] == [1, 1, 1]
    assert "the sites test on their own samples, since for the rank None" in caplog.text


def test_a_function_that_fails_for_the_server_and_has_no_other_test_samples_is_refused():
    def data(rank):
        return TensorDataset(torch.zeros(4, 2), torch.arange(4) + rank)

    with pytest.raises(InputError, match="For the rank None, return"):
        data_of({"workers": 2, "data": data, "transport": "inprocess"})


@pytest.mark.parametrize("is_labelled", [False, True])
def test_texts_train_without_a_central_test_file(tmp_path, small, is_labelled):
    for rank in range(3):
        lines = [{"text": SENTENCES[label]} | {"label": "abc"[label]} for label in own_labels(rank)]
        (tmp_path / f"{rank}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    data = {"name": "text", "path": tmp_path / "{rank}.jsonl", "tokenizer": small, "length": 8}
    job = {"workers": 3, "steps": 10, "batch": 4, "transport": "inprocess", "optimizer": {"name": "adamw", "lr": 0.01}}
    job |= {
        "model": {"name": "hf", "id": small},
        "data": data | ({} if is_labelled else {"label": None}),
    }
    summary = run(job)
    assert summary["preprocessing"].get("classes") == (["a", "b", "c"] if is_labelled else None)
    assert summary["test_loss"] < summary["initial"]["test_loss"]
