"""`load` and `predict` on tables, as people have them."""

import io
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quorumsgd
from quorumsgd.cli import main
from quorumsgd.data.own_files import hold_out
from quorumsgd.errors import InputError
from quorumsgd.inference import sheets
from tests.commands import summary
from tests.plain_pytorch.jobs import SMALL, saved

STORED = Path(__file__).parents[1] / "runs/stored"


def plants(count, seed):
    rng = np.random.default_rng(seed)
    frame = pandas.DataFrame({"id": [f"{number:04}" for number in range(count)]})
    frame["Leaf Length"], frame["rain"] = rng.normal(50, 10, count).round(2), rng.integers(0, 900, count)
    frame["soil"], frame["shaded"] = rng.choice(["Clay", "Sand", "None"], count), rng.random(count) < 0.5
    score = (frame["Leaf Length"] - 50) / 10 + (frame.soil == "Clay") - frame.shaded + rng.normal(0, 0.5, count)
    return frame.assign(crop=np.select([score > 0.5, score < -0.5], ["Winter_Wheat", "=Rye"], "Oats"))


NEW = plants(60, 2)


def trained(folder, frame, label="crop", data=(), **keys):
    """The run is moved, and its data is gone."""
    frame.to_csv(folder / "train.csv", index=False)
    data = {"name": "csv", "path": folder / "train.csv", "label": label, "ignore": "id", **dict(data)}
    quorumsgd.run(SMALL | {"data": data, "steps": 30} | keys, folder / "first")
    (folder / "train.csv").unlink()
    shutil.rmtree(folder / "first/checkpoint")
    return (folder / "first").rename(folder / "run")


def held_out(frame):
    return frame.iloc[hold_out(len(frame), 0.2, Path())[1]]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("plants"), plants(300, 1), keep_best="accuracy", eval_every=5)


@pytest.fixture(scope="module")
def model(out):
    return quorumsgd.load(out)


@pytest.fixture(scope="module")
def by_hand(out):
    """The probabilities of NEW, from the summary's notes and the bare weights."""
    notes, weights = summary(out)["preprocessing"], saved(out)
    soils = [NEW.soil == soil for soil in ("Clay", "None", "Sand")]
    inputs = np.column_stack([NEW["Leaf Length"], NEW.rain, *soils, ~NEW.shaded, NEW.shaded]).astype(float)
    inputs = torch.tensor((inputs - notes["mean"]) / notes["std"]).float()
    hidden = (inputs @ weights["1.weight"].T + weights["1.bias"]).relu()
    return (hidden @ weights["3.weight"].T + weights["3.bias"]).softmax(dim=1).numpy()


@pytest.fixture
def predict(out, tmp_path, capsys):
    """Runs the command on a file's content, and returns its output, or its message if it is refused."""

    def run(content, *options, folder=out, name="new.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["predict", str(folder), str(tmp_path / name), *options])
        printed = capsys.readouterr()
        run.said = printed.err
        assert status in (0, 2)
        return printed.err if status else pandas.read_csv(io.StringIO(printed.out), dtype={"id": str})

    return run


def test_the_test_rows_get_the_summarys_scores(out, model):
    rows = held_out(plants(300, 1))
    assert (model.predict(rows) == rows.crop).mean() == summary(out)["accuracy"] > 0.5
    chances = model.predict_proba(rows)[np.arange(len(rows)), [model.classes.index(crop) for crop in rows.crop]]
    assert -np.log(chances).mean() == pytest.approx(summary(out)["test_loss"], rel=1e-6)


def test_the_model_is_a_module_with_the_files_weights(out, model):
    assert isinstance(model, torch.nn.Module) and not model.training and model(torch.zeros(2, 7)).shape == (2, 3)
    torch.testing.assert_close(model.state_dict(), saved(out))
    for best in (quorumsgd.load(out, best=True), quorumsgd.load(out / "best.safetensors")):
        torch.testing.assert_close(best.state_dict(), saved(out, "best"))
    outer = torch.nn.Sequential(best)
    outer.load_state_dict({f"0.{name}": weight for name, weight in saved(out).items()})
    torch.testing.assert_close(best.state_dict(), saved(out))


@pytest.mark.parametrize(
    "rows",
    [
        NEW,
        NEW.drop(columns=["crop", "id"]).iloc[:, ::-1].rename(columns=lambda name: name.upper().replace(" ", "_")),
        NEW.set_index("id").convert_dtypes().astype({"soil": "category"}),
        NEW.astype(str),
        NEW.to_dict("records"),
        NEW.to_dict("list"),
        NEW.iloc[0],
        NEW.iloc[0].to_dict(),
        NEW.iloc[:, 1:5].to_numpy(),
        NEW.iloc[0, 1:5].tolist(),
    ],
    ids=["whole", "renamed", "typed", "text", "dicts", "lists", "series", "dict", "array", "list"],
)
def test_rows_from_python_in_any_form(rows, model, by_hand):
    chances = model.predict_proba(rows)
    assert len(chances) in (1, len(NEW)) and chances == pytest.approx(by_hand[: len(chances)], abs=1e-6)


@pytest.mark.parametrize(
    "content",
    [
        NEW.to_csv(),
        "Harvest 2024\n\n" + NEW.drop(columns="crop").to_csv(index=False, sep=";", decimal=",") + ";;;\n\n",
        NEW.iloc[:, ::-1].to_csv(index=False, sep="\t", lineterminator="\r\n").upper().encode("utf-16"),
        NEW[:30].to_csv(index=False) + "# the second field\n" + NEW[30:].to_csv(index=False),
        NEW.assign(note='5" of "rain"\nin a day').to_csv(index=False),
        NEW.assign(note="-").to_csv(index=False).replace(",-\n", ',5" caf\xe9\n', 1).encode("cp1252"),
    ],
    ids=["pandas", "german", "utf-16", "joined", "quoted lines", "stray quote"],
)
@pytest.mark.parametrize("block", [300, 1 << 20])
def test_a_file_as_people_save_it(content, block, predict, by_hand, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", block)
    written = predict(content, "--keep", "id")
    assert list(written) == ["id", "prediction", "probability_=Rye", "probability_Oats", "probability_Winter_Wheat"]
    assert written.id.tolist() == NEW.id.tolist() and written.iloc[:, 2:].to_numpy() == pytest.approx(by_hand, abs=1e-6)
    assert written.prediction.tolist() == np.array(["'=Rye", "Oats", "Winter_Wheat"])[by_hand.argmax(axis=1)].tolist()


@given(st.lists(st.integers(0, 59), min_size=1, max_size=40), st.permutations(list(NEW)), st.integers(80, 600))
def test_rows_keep_their_order_and_number_in_blocks_of_any_size(out, model, by_hand, rows, columns, block):
    NEW.iloc[rows][columns].to_csv(out.parent / "some.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sheets, "BLOCK_BYTES", block)
        assert model.predict_proba(out.parent / "some.csv") == pytest.approx(by_hand[rows], abs=1e-6)


def test_parquet(predict, by_hand):
    pytest.importorskip("pyarrow")
    written = predict(NEW.to_parquet(), "--keep", "rain", name="new.parquet")
    assert written.rain.equals(NEW.rain) and written.iloc[:, 2:].to_numpy() == pytest.approx(by_hand, abs=1e-6)


HEADER = "leaf length,rain,soil,shaded\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("leaf length,rainfall,soil,shaded\n1,2,clay,true\n", "needs the column 'rain', and the header of"),
        ("1,2,clay,true\n", "needs the columns 'Leaf Length', 'rain'"),
        (HEADER, "there are no rows"),
        ("", "there are no rows"),
        (HEADER + "1,2,clay,true\n" * 50 + "1,wet,clay,true\n", "line 52 of"),
        (HEADER + "1,2,clay,true\n" * 50 + "1,,clay,true\n", "line 52 of"),
        (HEADER + "1,inf,clay,true\n", "has 'inf' in the column 'rain'"),
        (HEADER + "1,2,clay,true\n" * 50 + "1,2,3,clay,true\n", "line 52 of"),
        (HEADER.replace(",", ";") + "1,250;2;clay;true\n", "Set --decimal to"),
        (b"PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_a_slip_is_named_and_leaves_no_file(content, message, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", 200)
    said = predict(content, "--out", str(tmp_path / "predictions.csv"))
    assert message in said and "data." not in said and [path.name for path in tmp_path.iterdir()] == ["new.csv"]


def test_the_samples_are_never_overwritten(predict, tmp_path):
    assert "holds the samples" in predict(NEW.to_csv(), "--out", str(tmp_path / "new.csv"))


def test_an_empty_cell_keeps_its_row(out, model, predict, caplog, monkeypatch):
    mean = summary(out)["preprocessing"]["mean"][1]
    content = f"{HEADER}40,,clay,true\n40,{mean},clay,true\n"
    assert predict(content, "--missing", "skip").isna().all(axis=1).tolist() == [True, False]
    assert "line 2 of" in predict.said and "1 such row gets no prediction" in predict.said
    first, second = predict(content, "--missing", "mean").to_numpy().tolist()
    assert first == second
    with pytest.raises(InputError, match="reads its category None as missing"):
        model.predict(pandas.read_csv(io.StringIO(NEW.to_csv())))
    monkeypatch.setattr(logging.getLogger("quorumsgd"), "handlers", [caplog.handler])
    model.predict(pandas.read_csv(io.StringIO(NEW.to_csv())), missing="mean")
    assert "reads its category None as missing" in caplog.text


def test_an_unseen_category_counts_as_none_and_is_named(out, model, predict, monkeypatch):
    monkeypatch.setattr(sheets, "BLOCK_BYTES", 100)
    written, notes = predict(HEADER + "40,3,Peat,true\n" * 20), summary(out)["preprocessing"]
    inputs = torch.tensor((np.array([[40, 3, 0, 0, 0, 0, 1]]) - notes["mean"]) / notes["std"]).float()
    assert written.iloc[0, 1:].tolist() == pytest.approx(model(inputs).softmax(dim=1)[0].tolist())
    assert "'soil'" in predict.said and predict.said.count("'peat'") == 1


@pytest.mark.parametrize("data", [{}, {"standardise_targets": True}, {"missing": "median"}])
def test_a_regression_is_in_the_targets_units(data, tmp_path):
    frame = plants(100, 3).drop(columns="crop").assign(price=lambda rows: 5000 * rows["Leaf Length"])
    frame["rain"] = frame.rain.mask(frame.index % 4 == 0) if "missing" in data else frame.rain
    out, rows = trained(tmp_path, frame, "price", data, loss="mse"), held_out(frame)
    unit = summary(out)["preprocessing"].get("target_std", 1)
    errors = quorumsgd.load(out).predict(rows) - rows.price
    assert (errors**2).mean() == pytest.approx(summary(out)["test_loss"] * unit**2, rel=1e-4)
    assert errors.abs().mean() < 0.1 * rows.price.mean()


def test_one_output_gives_two_classes(tmp_path):
    frame = plants(100, 3)
    out, rows = trained(tmp_path, frame, "shaded", loss="torch.nn:BCEWithLogitsLoss"), held_out(frame)
    model = quorumsgd.load(out)
    assert model.classes == [False, True] and (model.predict(rows) == rows.shaded).mean() == summary(out)["accuracy"]
    chances = model.predict_proba(rows)[np.arange(len(rows)), rows.shaded.astype(int)]
    assert -np.log(chances).mean() == pytest.approx(summary(out)["test_loss"], rel=1e-5)


def test_a_table_without_a_header_is_read_with_or_without_its_label(tmp_path, predict):
    frame = plants(100, 3)[["rain", "crop", "Leaf Length"]]
    frame.to_csv(tmp_path / "train.csv", index=False, header=False)
    data = {"name": "csv", "path": tmp_path / "train.csv", "label": "1", "header": False}
    accuracy = quorumsgd.run(SMALL | {"data": data}, tmp_path / "run")["accuracy"]
    for rows in (held_out(frame), held_out(frame).drop(columns="crop")):
        written = predict(rows.to_csv(index=False, header=False), folder=tmp_path / "run")
        assert (written.prediction.str.lstrip("'") == held_out(frame).crop.tolist()).mean() == accuracy
    assert "there are 4 columns and no names" in predict("5,6,7,8\n", folder=tmp_path / "run")


def test_the_runs_of_the_first_release_need_no_data(tmp_path):
    stored = STORED / "3c5b4cf"
    rows, model = held_out(pandas.read_csv(stored / "ill.csv")), quorumsgd.load(stored / "classes")
    assert (model.predict(rows) == rows.ill).mean() == summary(stored / "classes")["accuracy"]
    assert main(["export", str(stored / "regression"), "--out", str(tmp_path)]) == 0
    rows = held_out(pandas.read_csv(stored / "houses.csv"))
    errors = quorumsgd.load(tmp_path).predict(rows) - rows.price
    assert (errors**2).mean() == pytest.approx(summary(stored / "regression")["test_loss"])
