"""Tables without a header, with words or gaps, and as Parquet."""

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import QuorumError, run
from quorumsgd.data.cells import number, numbers
from tests.data.files import everything, from_csv, plan

ROWS = "4,2.5,0\n1,0.5,1\n2,-1,0\n"


def read(tmp_path, text, **options):
    inputs, targets = everything(from_csv(tmp_path, text, **options).train)
    return inputs.tolist(), targets.tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (ROWS, {"label": 2}),
        (ROWS, {"label": -1}),
        (ROWS, {"label": 2, "header": False}),
        (ROWS.replace(",", ";").replace(".", ","), {"label": 2}),
        ("Plants, 2026\n\n" + ROWS, {"label": 2}),
        (ROWS.replace(",0\n", ",elm\n").replace(",1\n", ",oak\n"), {"label": 2}),
        ("a,b,kind\n" + ROWS, {"label": 2}),
        ("0,1,2\n" + ROWS, {"label": 2}),
        ("2018,2019,2020\n" + ROWS, {"label": 2020}),
        ("x,4,2.5,0\ny,1,0.5,1\nz,2,-1,0\n", {"label": 3, "ignore": [0]}),
    ],
)
def test_a_label_may_be_a_position_and_no_sample_becomes_the_header(tmp_path, text, options):
    assert read(tmp_path, text, **options) == ([[4, 2.5], [1, 0.5], [2, -1]], [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROWS, {}, "seems to have no header, so give the label's position, from 0 to 2"),
        (ROWS, {"label": 7}, "from 0 to 2"),
        ("2,2.5,0\n" + ROWS, {"label": 2}, "line 1 .* may be a header or a sample"),
        ("1,2,oak\n3,4,elm\n5,6,oak\n", {"label": "oak"}, "looks like a sample"),
        ("a,label\n1,0\n,1\n?,0\n2,\n", {}, "line 3 .* 3 of 4 rows lack a value.\n.*data.missing"),
        ("a,label\nx,0\n1,1\nx,0\n1,1\n", {}, "line 2 .* has 'x' .*\n.*data.categorical"),
        ("a,label\n1_0,0\n2,1\n", {}, "line 2 .* has '1_0'"),
        ('a,n,label\n1,"x\ny",0\n\nz,,1\n', {"ignore": "n"}, "line 5 .* has 'z'"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, text, options, message):
    with pytest.raises(QuorumError, match=message):
        from_csv(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("missing", "inputs", "targets"),
    [
        ("drop", [1, 2, 9], [0, 0, 1]),
        ("mean", [1, 4, 2, 9], [0, 1, 0, 1]),
        ("median", [1, 2, 2, 9], [0, 1, 0, 1]),
    ],
)
def test_incomplete_rows_are_dropped_or_filled_and_counted(tmp_path, caplog, missing, inputs, targets):
    text = "a,label\n1,0\nNA,1\n2,0\n9,1\n100,\n"
    assert read(tmp_path, text, missing=missing) == ([[each] for each in inputs], targets)
    assert f"{5 - len(inputs)} of the 5 rows" in caplog.text


def test_a_column_of_a_few_words_is_one_hot_and_one_of_numbers_on_request(tmp_path):
    text = "soil,zip,label\nsand,10,0\nClay,20,1\nclay ,10,0\nsand,10,1\n"
    assert read(tmp_path, text)[0] == [[0, 1, 10], [1, 0, 20], [1, 0, 10], [0, 1, 10]]
    data = from_csv(tmp_path, text, categorical="zip", standardise=True)
    assert everything(data.train).inputs.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [1, 0, 1, 0], [0, 1, 1, 0]]
    assert data.notes["categories"] == {"soil": ["clay", "sand"], "zip": [10, 20]}


def test_row_numbers_that_pandas_has_read_back_are_no_feature(tmp_path):
    text = "Unnamed: 0.1,Unnamed: 0,a,label\n0,0,5,x\n1,1,6,x\n2,2,7,y\n"
    assert from_csv(tmp_path, text).notes["features"] == ["a"]
    assert from_csv(tmp_path, text, keep_index=True).notes["features"] == ["Unnamed: 0.1", "Unnamed: 0", "a"]


def test_parquet_gives_what_the_same_csv_does(tmp_path):
    columns = {"a": [0.1, None, 3, 4], "soil": ["x", "y", None, "x"], "n": [1, 2, 3, 4], "label": list("pqpq")}
    frame = pandas.DataFrame(columns, index=[5, 6, 8, 9])
    frame.to_parquet(tmp_path / "t.parquet")
    data = plan({"name": "parquet", "path": tmp_path / "t.parquet", "test": tmp_path / "t.parquet", "missing": "mean"})
    expected = from_csv(tmp_path, frame.to_csv(), missing="mean", standardise=True)
    assert data.data.notes == expected.notes and data.data.train.digest() == expected.train.digest()
    (tmp_path / "t.parquet").write_text(ROWS)
    with pytest.raises(QuorumError, match="Name a Parquet file"):
        plan({"name": "parquet", "path": tmp_path / "t.parquet"})


def test_standardised_targets_are_scored_in_those_units(tmp_path):
    (tmp_path / "t.csv").write_text("a,price\n" + "".join(f"{a},{200_000 + 3000 * a}\n" for a in range(50)))
    data = {"name": "csv", "path": tmp_path / "t.csv", "label": "price"}
    job = {"data": data | {"standardise_targets": True}, "loss": "mse", "workers": 2, "transport": "inprocess"}
    summary = run(job | {"steps": 60})
    assert summary["test_loss"] < 0.05 and 250_000 < summary["preprocessing"]["target_mean"] < 300_000


@given(st.lists(st.text("0123456789.,e-+ ", max_size=6), min_size=1, max_size=3), st.sampled_from(".,"))
def test_a_whole_column_is_read_as_each_of_its_cells_is(cells, mark):
    expected = np.array([number(cell, mark) for cell in cells], float)
    np.testing.assert_array_equal(numbers(np.array(cells, object), mark), expected)
