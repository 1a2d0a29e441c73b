"""What makes a grid's figures comparable: one scale, one order, true names, and the score that was asked for."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.colors import to_rgb

from quorumsgd import QuorumError
from quorumsgd.bench.record import Manifest
from quorumsgd.bench.report.defences import name_of_defence
from quorumsgd.bench.report.grid_page import grid_page
from quorumsgd.bench.report.results import Results
from quorumsgd.bench.report.scales import PERCENT, Shades, Span
from quorumsgd.bench.report.table import Number
from quorumsgd.cli import main
from tests.bench.by_hand import grid_of, table

# The rules swap places between the two settings. Each has a score of 80 in one.
SWAPPING = {("a", "1"): 0.9, ("b", "1"): 0.8, ("a", "2"): 0.1, ("b", "2"): 0.8}
SCORED = {
    ("a",): {"accuracy": 0.9, "test_loss": 0.5, "f1": 0.25, "mae": 2.0, "mine": 1.0},
    ("b",): {"accuracy": 0.8, "test_loss": 0.4, "f1": 0.75, "mae": 3.0, "mine": 2.0},
}


def parts_of(manifest, folder, score=None):
    page = grid_page(Results(manifest, folder, score))
    return {part.name: part for parts in page.sections.values() for part in parts}


@pytest.fixture
def swapping(tmp_path):
    summaries = {labels: {"accuracy": accuracy} for labels, accuracy in SWAPPING.items()}
    return parts_of(grid_of(tmp_path, ["rule", "f"], summaries), tmp_path)


def test_heat_maps_share_a_scale_and_a_bar_and_keep_the_order_of_their_columns(swapping):
    first, second = (swapping[f"{f}-f-{f}-heat-map"] for f in "12")
    assert first.table.headings == second.table.headings == ["attack", "a", "b"]
    assert [swapping[f"{f}-f-{f}-ranking"].table.rows[0][0] for f in "12"] == ["a", "b"]
    (left, bar), (right, _) = first.figure().axes, second.figure().axes
    assert left.patches[1].get_facecolor() == right.patches[1].get_facecolor() != left.patches[0].get_facecolor()
    # The bar runs from 10 to 90, so 20 is at an eighth of it.
    assert (bar.get_xticks()[0], bar.get_xticklabels()[0].get_text()) == (0.125, "20")
    assert bar.get_xlabel() == "test accuracy, % (darker is worse)"


def test_the_panels_of_all_settings_share_their_range(swapping):
    figures = [figure for f in "12" for figure in swapping[f"{f}-f-{f}-curves"].pages()]
    # From 10 to 90, and 4% of that beyond each end.
    assert [figure.axes[0].get_ylim() for figure in figures] == [pytest.approx((6.8, 93.2))] * 2


def test_worse_is_darker_in_grey_too():
    colours = Shades(PERCENT, 1, "").gradient()
    greys = [0.299 * red + 0.587 * green + 0.114 * blue for red, green, blue in map(to_rgb, colours)]
    assert greys == sorted(set(greys)) and greys[-1] - greys[0] > 0.7


def test_a_score_that_blows_up_squeezes_no_scale_and_widens_no_table():
    span = Span.of([0.1, 1, 1e30])  # it ends at 1,000 times the median
    assert span == Span(0.1, 1000, is_log=True, is_cut=True) and span.place(10) == pytest.approx(0.5)
    assert Span.of([-1e9, 0.5, 0.9], floor=-1) == Span(-1, 0.9, is_cut=True)
    assert Number(-1e20, digits=".3f").mean_text == "-1e+20"


@pytest.mark.parametrize(
    ("word", "resolved", "defence", "name"),
    [
        ("auto", "verified", None, "verified mean"),  # a cell that has not run yet
        ("Auto", "voted", "voted", "vote"),
        ("auto", "average", "none", "no defence"),
        ("auto", "average", None, "no defence"),
        ("auto", "guarded", "rule", "guarded (auto)"),
        ("auto(clip=1)", "scaled_caf", "rule", "scaled_caf(clip=1) (auto)"),
        ("auto", "", None, None),  # infeasible
        ("Ours", "verified", "verified", None),
        ("average", "average", "none", None),
    ],
)
def test_auto_is_named_after_what_ran(word, resolved, defence, name):
    assert name_of_defence(word, resolved, defence) == name


def test_each_setting_names_its_own_defence(tmp_path):
    defences = {("auto", "0"): "none", ("auto", "1"): "verified", ("krum", "0"): "rule", ("krum", "1"): "rule"}
    summaries = {labels: {"accuracy": 0.9, "defence": name, "workers": []} for labels, name in defences.items()}
    parts = parts_of(grid_of(tmp_path, ["rule", "f"], summaries), tmp_path)
    assert parts["1-f-0-heat-map"].table.csv().startswith("attack,no defence,krum\n")
    assert r"attack & verified mean & krum \\" in parts["2-f-1-heat-map"].table.latex()
    assert [list(map(str, row)) for row in parts["against-f"].table.rows] == [
        ["no defence", "90.0", ""],
        ["verified mean", "", "90.0"],
        ["krum", "90.0", "90.0"],
    ]


def test_auto_in_a_grid_of_the_first_release_is_the_rule_that_it_ran(tmp_path):
    out = shutil.copytree(Path(__file__).with_name("stored") / "3c5b4cf", tmp_path / "out")
    assert main(["report", str(out), "--score", "test_loss"]) == 0
    # Their losses are 2.5231, 2.5232 and 2.568.
    assert [row[0] for row in table(out, "ranking")] == [r"scaled\_caf (auto)", "lasa", r"robust\_lr"]
    first = next(csv.DictReader((out / "results.csv").read_text().splitlines()))
    assert (first["rule"], first["rule_that_ran"]) == ("auto", "scaled_caf (auto)")
    assert "test loss (darker is worse)" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("score", "best"),
    [(None, "a"), ("test_loss", "b"), ("F1", "b"), ("mae", "a"), ("mine:max", "b"), ("mine:min", "a")],
)
def test_any_score_ranks_in_its_own_direction(tmp_path, score, best):
    assert parts_of(grid_of(tmp_path, ["rule"], SCORED), tmp_path, score)["ranking"].table.rows[0][0] == best


def test_an_attack_without_a_goal_does_not_count_in_a_ranking_by_success(tmp_path):
    summaries = {("a", "dba"): {"attack_success_rate": 0.5}, ("a", "reverse"): {"status": "diverged"}}
    parts = parts_of(grid_of(tmp_path, ["rule", "attack"], summaries), tmp_path, "attack_success_rate")
    assert list(map(str, parts["ranking"].table.rows[0][:3])) == ["a", "50.0", "dba"]


def test_a_score_that_is_not_there_or_has_no_direction_is_refused(tmp_path):
    manifest = grid_of(tmp_path, ["rule"], SCORED)
    with pytest.raises(QuorumError, match=r"'auroc', but no cell.*\nChoose from: accuracy, f1, mae, mine, test_loss\."):
        Results(manifest, tmp_path, "auroc")
    with pytest.raises(QuorumError, match="--score mine:max or --score mine:min"):
        Results(manifest, tmp_path, "mine")
    assert {"f1", "mae", "mine"} < set(Results(manifest, tmp_path).as_table().headings)


def test_the_users_own_metric_ranks_in_the_direction_that_the_grid_has_recorded(tmp_path):
    manifest = grid_of(tmp_path, ["rule"], SCORED)
    replace(manifest, cells=[replace(cell, signs={"mine": -1}) for cell in manifest.cells]).write(tmp_path)
    assert parts_of(Manifest.read(tmp_path), tmp_path, "mine")["ranking"].table.rows[0][0] == "a"


@pytest.mark.parametrize(("score", "rate"), [(None, "0.1"), ("mae", "0.2"), ("validation_mae", "0.2"), ("loss", "0.1")])
def test_tuning_goes_by_the_asked_score_on_the_validation_split(tmp_path, score, rate):
    summaries = {
        ("a", "0.1"): {"accuracy": 0, "validation_accuracy": 0.9, "mae": 0, "validation_mae": 5, "loss": 9},
        ("a", "0.2"): {"accuracy": 1, "validation_accuracy": 0.8, "mae": 9, "validation_mae": 4, "loss": 0},
    }
    summaries["a", "0.1"]["validation_loss"], summaries["a", "0.2"]["validation_loss"] = 1, 2
    (chosen,) = Results(grid_of(tmp_path, ["rule", "lr"], summaries, tuned=["lr"]), tmp_path, score).chosen
    assert chosen.cell.point["lr"] == rate
