"""One table in every kind of file: in training, at private sites and in predict."""

import json
import unicodedata

import pandas
import pytest

import quorumsgd
from quorumsgd import QuorumError
from quorumsgd.cli import main
from quorumsgd.inference import sheets
from tests.data.files import everything, from_csv, plan

FRAME = pandas.DataFrame({"a": [4, 1, 2], "b": [2.5, 0.5, -1], "label": ["elm", "red oak", "elm"]})
EXPECTED = ([[4, 2.5], [1, 0.5], [2, -1]], [0, 1, 0])
ROWS = "4 2.5 0\n1 0.5 1\n2 -1 0\n"
RUSSIAN = FRAME.assign(soil=["глина", "песок", "глина"]).rename(columns={"a": "высота"})


def values(samples):
    return tuple(part.tolist() for part in everything(samples))


def read(path, keys=(), **options):
    return plan({"name": "table", "path": path, "test": path, "standardise": False, **options}, **dict(keys)).data


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (ROWS, {"label": -1}),
        (ROWS, {"label": 2, "header": False}),
        (ROWS.replace(".", ","), {"label": -1}),
        (ROWS.replace(" ", "\t\t"), {"label": -1}),
        ("\t" + ROWS.replace(" ", "\t").replace("\n", "\n\t"), {"label": -1}),
        ("4\t2.5\t0\n1\t\t0.5\t1\n2\t-1\t\t0\n", {"label": -1}),
        ('4   2.5\t"elm"\n1   0.5\t"red oak"\n2   -1\t"elm"\n', {"label": -1}),
        ("Trees of the north wood\n\n" + ROWS, {"label": -1}),
        ("a b label\n" + ROWS, {}),
        ("a b label\n" + ROWS, {"label": 2}),
        ("# a b label\n" + ROWS, {}),
        ("#a b label\n" + ROWS + "# the end\n", {}),
        ("Trees by label, in 2026\n\na b label\n" + ROWS + "\na b label\n", {}),
        ("   a     b  label  \r\n   4   2.5      0\r\n   1   0.5      1\r\n   2    -1      0", {}),
        ('"leaf length" b label\n4 2.5 elm\n1 0.5 "oak, ""red"""\n2 -1 elm\n', {}),
        ("leaf length\tb\t\tlabel\n4\t\t2.5\t\telm\n1\t\t0.5\t\tred oak\n2\t\t-1\t\telm\n", {}),
        ('"a" "b" "label"\n"1" 4 2.5 "elm"\n"2" 1 0.5 "oak"\n"3" 2 -1 "elm"\n', {}),
        (FRAME.replace("red oak", "oak").to_string(), {}),
    ],
)
def test_blanks_may_part_the_columns(tmp_path, text, options):
    assert values(from_csv(tmp_path, text, **options).train) == EXPECTED


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", ["", "the day,a,b,the kind\n"])
def test_blanks_inside_cells_part_nothing_where_there_is_a_delimiter(tmp_path, delimiter, header):
    text = header + "1 May,4,2.5,an elm\n2 May,1,0.5,an oak\n3 May,2,-1,an elm\n"
    assert values(from_csv(tmp_path, text.replace(",", delimiter), label=-1, ignore=[0]).train) == EXPECTED


def test_two_tabs_in_a_table_of_single_ones_are_an_empty_cell(tmp_path):
    data = from_csv(tmp_path, "4\t\t0\n1\t3\t1\n\t5\t0\n", label=-1, missing="mean")
    assert values(data.train) == ([[4, 4], [1, 3], [2.5, 5]], [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a b label\n" + ROWS + "7 1\n", {"missing": "mean"}, "line 5 .* has 2 cells between blanks"),
        ("7 1\n" + ROWS, {"label": -1, "header": False}, "line 1 .* has 2 cells between blanks"),
        ("leaf length b label\n" + ROWS, {}, "line 2 .* has 3 cells .* Quote any cell or heading"),
        ("leaf length b kind\n" + ROWS, {"label": -1, "header": True}, "line 2 .* has 3 cells"),
    ],
)
def test_a_row_of_another_width_between_blanks_is_refused(tmp_path, text, options, message):
    with pytest.raises(QuorumError, match=message):
        from_csv(tmp_path, text, **options)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,spam\n4,2.5,ham\n1,0.5,spam\n2,-1,ham\n",
        ",a,b,spam\n0,4,2.5,ham\n1,1,0.5,spam\n2,2,-1,ham\n",
        "a,2020,spam\n4,2.5,ham\n1,0.5,spam\n2,-1,ham\n",
        "2019,2020,spam\n4,2.5,ham\n1,0.5,spam\n2,-1,ham\n",
        "0,1,spam\n4,2.5,ham\n1,0.5,spam\n2,-1,ham\n",
        "a b spam\n4 2.5 ham\n1 0.5 spam\n2 -1 ham\n",
    ],
)
def test_the_label_may_be_named_as_one_of_its_classes(tmp_path, text):
    assert values(from_csv(tmp_path, text, label="spam").train) == EXPECTED


WRITERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.dat": lambda frame, path: frame.to_csv(path, index=False, sep=" "),
    "t.json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "index.parquet": lambda frame, path: frame.set_index(frame.columns[0]).to_parquet(path),
    "levels.parquet": lambda frame, path: frame.set_index([frame.columns[0], "label"], append=True).to_parquet(path),
    "twice.parquet": lambda frame, path: frame.set_index("label", drop=False).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_samples_and_one_class_for_nfc_and_nfd(tmp_path, name):
    frame = FRAME.assign(label=["épicéa", "érable", unicodedata.normalize("NFD", "épicéa")])
    for prefix in ("", "0", "1"):
        WRITERS[name](frame, tmp_path / (prefix + name))
    data, at_sites = read(tmp_path / name), read(tmp_path / ("{rank}" + name))
    assert values(data.train) == values(at_sites.private(1)) == EXPECTED
    assert data.notes["classes"] == at_sites.notes["classes"] == ["épicéa", "érable"]


def test_records_may_nest_and_lack_keys(tmp_path):
    records = [
        {"leaf": {"w": 1}, "wet": True, "label": 0},
        {"label": 1, "wet": False},
        {"leaf": {"w": "3"}, "label": 1},
    ]
    (tmp_path / "t.json").write_text(json.dumps(records))
    data = read(tmp_path / "t.json", missing="mean")
    assert data.notes["features"] == ["leaf.w", "wet"]
    assert values(data.train) == ([[1, 0, 1], [2, 1, 0], [3, 0, 0]], [0, 1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "label": 0}\n{"a": 2, "label": }\n', "line 2 of .* is no JSON"),
        ("[[1, 0], [2, 1]]", "row 1 of .* is no record"),
        (FRAME.to_json(), "is one object, with the keys"),
        ('[{"a": 1, "label": 0}, {"label": 1}]', "row 2 of .* in the column 'a'"),
        ("[]", "is empty"),
        ("[" * 100_000, "nests too deep"),
    ],
    ids=["broken", "lists", "columns", "gap", "empty", "deep"],
)
def test_faulty_json_is_named(tmp_path, text, message):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(QuorumError, match=message):
        read(tmp_path / "t.json")


def test_format_1_keeps_its_columns_and_its_encoding(tmp_path):
    FRAME.set_index("a").to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet", {"format": 1}).notes["features"] == ["b"]
    RUSSIAN.to_csv(tmp_path / "t.csv", index=False, encoding="cp1251")
    assert read(tmp_path / "t.csv", {"format": 1}).notes["features"][0] == "высота".encode("cp1251").decode("cp1252")


def test_sites_read_their_files_in_the_given_encoding(tmp_path):
    for rank in range(2):
        RUSSIAN.to_csv(tmp_path / f"{rank}.csv", index=False, encoding="cp866")
    assert read(tmp_path / "{rank}.csv", encoding="cp866").notes["categories"] == {"soil": ["глина", "песок"]}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    RUSSIAN.to_csv(folder / "t.csv", index=False, encoding="cp866")
    data = {"name": "csv", "path": folder / "t.csv", "test": folder / "t.csv", "encoding": "cp866"}
    quorumsgd.run({"data": data, "workers": 1, "steps": 2, "transport": "inprocess"}, folder / "run")
    return folder / "run"


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("heights", [[4, 1, 2], pandas.RangeIndex(3, 9, 2)], ids=["listed", "range"])
def test_predict_reads_every_kind_of_file(out, tmp_path, monkeypatch, name, heights):
    monkeypatch.setattr(sheets, "FRAME_ROWS", 2)
    model, rows = quorumsgd.load(out), RUSSIAN.assign(высота=heights)
    WRITERS[name](rows, tmp_path / name)
    assert model.predict_proba(tmp_path / name) == pytest.approx(model.predict_proba(rows))


def test_predict_takes_the_named_index_of_a_frame(out):
    model = quorumsgd.load(out)
    assert model.predict_proba(RUSSIAN.set_index(["soil", "b"])) == pytest.approx(model.predict_proba(RUSSIAN))


def test_predict_tries_the_trainings_encoding_or_takes_its_own(out, tmp_path, capsys):
    model, path = quorumsgd.load(out), tmp_path / "new.csv"
    for written, said in (("cp866", None), ("utf-16", None), ("koi8-r", "koi8-r")):
        RUSSIAN.to_csv(path, index=False, encoding=written)
        assert model.predict_proba(path, encoding=said) == pytest.approx(model.predict_proba(RUSSIAN))
    assert main(["predict", str(out), str(path), "--encoding", "koi8-r", "--keep", "soil"]) == 0
    assert "песок" in capsys.readouterr().out
