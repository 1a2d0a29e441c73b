"""Reports, on folders whose figures can be checked by hand."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import QuorumError, run
from quorumsgd.bench.report import write_report
from quorumsgd.bench.report.figures import Line, Panels
from quorumsgd.bench.report.maps import heat_map
from quorumsgd.bench.report.results import Results
from quorumsgd.bench.report.scales import Shades, Span
from quorumsgd.bench.report.table import Number, Table, with_best
from tests.bench.by_hand import grid_of, table
from tests.commands import lines, summary

NASTY = "=a_b <script>document.title='run'</script> & $x$|% from $5 to 10% of $6 λ≤1 ϵςΑℓ₂⁴"


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    accuracies = {
        ("average", "none"): (0.90, 0.92),
        ("average", "backdoor"): (0.1, 0.3),
        (NASTY, "none"): (0.88, 0.88),
        (NASTY, "backdoor"): (0.80, 0.86),
        ("krum", "none"): (0.95, None),
        ("krum", "backdoor"): (None, None),
    }
    summaries = {
        (*pair, str(seed)): accuracy
        and {"accuracy": accuracy} | ({"attack_success_rate": 0.5} if pair[1] != "none" else {})
        for pair, seeds in accuracies.items()
        for seed, accuracy in enumerate(seeds)
    }
    summaries["average", "backdoor", "0"] |= {"status": "diverged"}
    grid_of(folder, ["rule", "attack", "seed"], summaries, name=NASTY)
    write_report(folder)
    return folder


def test_the_tables_hold_the_hand_computed_figures(reported):
    assert table(reported, "heat-map") == [
        ["none", "91.0 ± 1.4", "88.0 ± 0.0", r"95.0\*"],
        ["backdoor", "20.0† ± 14.1 (success 50%)", "83.0 ± 4.2 (success 50%)", "missing"],
        ["worst case", "20.0† ± 14.1 (success 50%)", "83.0 ± 4.2 (success 50%)", r"95.0\*"],
    ]
    assert [row[1:] for row in table(reported, "ranking")] == [  # an unfinished rule comes last, however well it began
        ["83.0 ± 4.2", "backdoor", "50.0 ± 0.0", "backdoor", "88.0 ± 0.0", "-8.0"],
        ["20.0† ± 14.1", "backdoor", "50.0† ± 0.0", "backdoor", "91.0 ± 1.4", "-71.0"],
        [r"95.0\*", "none", "", "", r"95.0\*", "+4.0"],
    ]
    # Ranks 0, 2 and 3 are flagged, and ranks 0 and 1 attack.
    assert [table(reported, name)[0][2] for name in ("precision", "recall", "backdoor")] == ["33", "50", "50.0 ± 0.0"]
    assert table(reported, "cost")[0][1:] == ["2.00", "12.00", "2.00"] and len(table(reported, "lacking")) == 3
    assert all((reported / f"report/{name}.pdf").read_bytes().startswith(b"%PDF") for name in ("heat-map", "curves"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="install texlive-latex-recommended")
def test_the_tables_compile_and_the_figures_fit_one_column(reported, tmp_path):
    tables, figures = sorted(reported.glob("report/*.tex")), sorted(reported.glob("report/*.pdf"))
    body = [rf"\input{{{path}}}\par" for path in tables]
    body += [rf"\sbox0{{\includegraphics{{{path}}}}}\typeout{{width \the\wd0}}\usebox0\par" for path in figures]
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([start, *body, r"\end{document}"]))
    arguments = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    made = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert made.returncode == 0 and len(tables) >= 8, made.stdout
    widths = [float(points) / 72.27 for points in re.findall(r"width ([0-9.]+)pt", made.stdout)]
    assert len(widths) == len(figures) >= 6 and widths == pytest.approx([3.3] * len(widths), abs=0.01)


def test_lines_differ_without_colour_and_have_a_band_of_one_deviation():
    lines = {f"rule {number}": Line([1, 2], [number, 5.0], [0.5, 2.0]) for number in range(14)}
    (figure,) = Panels({"from $5 to 10% of $6": lines}, "step", "score").apart()
    (axes,) = figure.axes
    assert (
        len({line.get_marker() for line in axes.lines}) == len({str(line._dash_pattern) for line in axes.lines}) == 14
    )
    assert set(axes.collections[3].get_paths()[0].vertices[:, 1]) == {2.5, 3.5, 3, 7}


def test_success_counts_when_the_attack_stops_and_again_100_steps_later(tmp_path):
    rates = {"leaky": (0.99, 0.4, 0.1), "tight": (0.02, 0.01, 0.3)}
    summaries = {
        (rule, "dba"): {"accuracy": 0.9 if rule == "leaky" else 0.8, "attack_success_rate": rates[rule][2]}
        for rule in rates
    }
    manifest = grid_of(tmp_path, ["rule", "attack"], summaries)
    replace(manifest, cells=[replace(cell, stops=[50]) for cell in manifest.cells]).write(tmp_path)
    for cell, own in zip(manifest.cells, rates.values(), strict=True):
        records = [
            {"step": step, "accuracy": 0.5, "attack_success_rate": rate}
            for step, rate in zip((50, 150, 200), own, strict=True)
        ]
        (tmp_path / cell.folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    write_report(tmp_path)
    assert table(tmp_path, "success-ranking") == [
        ["tight", "80.0", "2.0", "dba", "1.0"],
        ["leaky", "90.0", "99.0", "dba", "40.0"],
    ]
    assert table(tmp_path, "ranking")[0] == ["leaky", "90.0", "dba", "99.0", "dba"]
    assert r"leaky & \textbf{90.0} & 99.0 & dba & 40.0" in (tmp_path / "report/success-ranking.tex").read_text()
    of_two = Results(replace(manifest, cells=[replace(cell, stops=[50, 200]) for cell in manifest.cells]), tmp_path)
    assert [run.get("attack_success_at_stop") for run in of_two.runs] == [0.99, 0.3]


def test_detection_goes_by_the_rules_weights_where_it_gives_them(tmp_path):
    weighed = [{"rank": rank, "suspicion": 0.9, "weight": weight} for rank, weight in enumerate([0, 0.4, 0.6, 3, None])]
    results = Results(
        grid_of(tmp_path, ["rule", "attack"], {("own", "ipm"): {"workers": weighed}, ("median", "ipm"): {}}), tmp_path
    )
    assert [run.detection for run in results.runs] == [(2, 2, 2, "weight"), (1, 3, 2, "suspicion")]


def test_detection_under_the_verified_mean_goes_by_bans_and_rejections(tmp_path):
    # The suspicion plays no part: here one rejected reply gives 1.
    facts = [(3, 2, 0), (None, 0, 9), (None, 99, 1), (None, 100, 0)]
    workers = [
        {"rank": rank, "banned": banned, "replies": replies, "rejected": rejected, "suspicion": min(1, rejected)}
        for rank, (banned, replies, rejected) in enumerate(facts)
    ]
    summary = {"workers": workers, "defence": "verified", "accuracy": 0.9}
    results = Results(grid_of(tmp_path, ["rule", "attack"], {("auto", "ipm"): summary}), tmp_path)
    assert results.runs[0].detection == (2, 2, 2, "audits")
    page = write_report(tmp_path).read_text()
    assert (
        "Under verified mean, a worker is flagged if an audit has banned it" in page
        and "suspicion ends above" not in page
    )


def test_a_verified_runs_report_shows_the_ban_and_the_undone_steps_and_no_suspicion(tmp_path, monkeypatch):
    monkeypatch.setattr("quorumsgd.ps.verify.spot_checks.chance_of_audit", lambda *_: 0)
    monkeypatch.setattr("quorumsgd.ps.verify.audit.SECRET.random", lambda: 0.99)
    attack = {"name": "sign_flip", "start": 2}
    run({"workers": 3, "f": 1, "steps": 14, "transport": "inprocess", "attack": attack}, tmp_path)
    page = write_report(tmp_path).read_text()
    # Step 5 is the first of the last 10, which are checked whole. The run goes back to its start.
    assert "audits banned worker 0 at step 5, and 4 steps were undone" in page
    assert "Suspicion over time" not in page and not (tmp_path / "report/suspicion.pdf").exists()
    assert [(row[1], row[-1]) for row in table(tmp_path, "workers")] == [("attacker", "5"), *[("honest", "")] * 2]
    assert [row[:3] for row in table(tmp_path, "bans")] == [["0", "attacker", "5"]]
    ((step, cause, detail),) = table(tmp_path, "undone")
    assert (step, cause) == ("5", "a ban") and detail.startswith("steps 1 to 4 ")
    assert f"The server made {summary(tmp_path)['audits']} audits" in page
    assert not (tmp_path / "report/faults.md").exists()


def test_a_diverged_cell_is_drawn_as_the_worst_and_a_failed_one_is_not():
    numbers = [Number(1), Number(2), Number(None, absent="diverged"), Number(None, absent="failed")]
    axes, _ = heat_map(Table(["attack", *"abcd"], [["reverse", *numbers]]), Shades(Span(1, 2), -1, "loss")).axes
    best, worst, diverged, failed = (patch.get_facecolor() for patch in axes.patches)
    assert [text.get_text() for text in axes.texts] == ["1.0", "2.0", "†", "–"]
    assert diverged == worst not in (best, failed)


def test_nothing_is_bold_where_all_read_the_same():
    for values, bold in (((0, 0.01), [False, False]), ((1, 1, 0), [True, True, False])):
        assert [number.is_best for number in with_best([Number(value) for value in values], 1)] == bold


def test_letters_that_the_figures_lack_are_warned_of_once(tmp_path, caplog):
    grid_of(tmp_path, ["rule"], {("中位数",): {"accuracy": 0.9}})
    write_report(tmp_path)
    assert sum("letters that their font lacks" in message for message in caplog.messages) == 1


def test_a_gap_of_zero_is_shown_like_any_other(tmp_path):
    grid_of(tmp_path, ["rule"], {("average",): {"accuracy": 0.9}})
    write_report(tmp_path)
    assert table(tmp_path, "ranking") == [["average", "90.0", "none", "90.0", "+0.0"]]


def test_a_name_stays_text_in_csv_and_latex(reported):
    for name in ("results.csv", "report/ranking.csv"):
        assert f"'{NASTY}" in [row[0] for row in csv.reader((reported / name).read_text().splitlines())]
    assert (
        r"=a\_b \textless{}script\textgreater{}"
        r"document.title='run'\textless{}/script\textgreater{} \& \$x\$\textbar{}\% from \$5 to 10\% of \$6 "
        r"$\lambda$$\leq$1 $\epsilon$$\varsigma$A$\ell$\textsubscript{2}\textsuperscript{4} "
        r"& \textbf{83.0} $\pm$ 4.2 &" in (reported / "report/ranking.tex").read_text()
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="install chromium")
def test_a_browser_shows_the_name_as_text_and_needs_nothing_else(reported, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    shown = subprocess.run(
        ["chromium", *flags, (reported / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(shown.stdout)
    assert texts.count(NASTY) >= 5 and "script" not in dict(tags) and "img" in dict(tags)
    assert all(
        value.startswith(("data:", "#")) for _, each in tags for name, value in each.items() if name in ("src", "href")
    )


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")))
def test_any_text_is_one_cell_and_no_formula(text):
    shown = Table(["name", "x"], [[text, Number(-1.0)]])
    (_, row), markdown = csv.reader(io.StringIO(shown.csv())), shown.markdown().split("\n")
    assert row[0].removeprefix("'") == text.replace("\r", " ").removeprefix("'") and row[1] == "-1.0"
    assert not row[0].lstrip().startswith(("=", "@")) and len(markdown) == 4
    assert markdown[2].replace("\\\\", "").replace("\\|", "").count("|") == 3
    assert shown.latex().replace("\\&", "").count("&") == 2


def test_tuning_takes_the_best_worst_case_on_validation_and_ignores_the_test_set(tmp_path):
    scores = {  # on validation, and on the test set
        ("a", "none", "0.1"): (0.9, 1.0),
        ("a", "ipm", "0.1"): (0.5, 1.0),
        ("a", "none", "0.2"): (0.6, 0.0),
        ("a", "ipm", "0.2"): (0.6, 0.0),
        ("b", "none", "0.1"): (0.3, 0.0),
        ("b", "ipm", "0.1"): (0.3, 0.0),
        ("b", "none", "0.2"): (0.9, 1.0),
        ("b", "ipm", "0.2"): None,
    }
    summaries = {
        labels: pair and {"validation_accuracy": pair[0], "accuracy": pair[1]} for labels, pair in scores.items()
    }
    manifest = grid_of(tmp_path, ["rule", "attack", "lr"], summaries, tuned=["lr"])
    assert {(run.rule, run.cell.point["lr"]) for run in Results(manifest, tmp_path).chosen} == {
        ("a", "0.2"),
        ("b", "0.1"),
    }


def test_a_lower_score_can_be_better_and_each_other_key_gets_a_sweep(tmp_path):
    losses = {
        ("median", attack, f): {"test_loss": int(f) * (2 if attack == "ipm" else 1)}
        for attack in ("none", "ipm")
        for f in "12"
    }
    grid_of(tmp_path, ["rule", "attack", "f"], losses)
    (tmp_path / "report").mkdir()
    (tmp_path / "report/.written").write_text("outdated.csv")
    for name in ("outdated.csv", "mine.csv"):
        (tmp_path / "report" / name).touch()
    write_report(tmp_path)
    assert table(tmp_path, "against-f") == [["median", "2", "4"]] and (tmp_path / "report/against-f.pdf").exists()
    assert (tmp_path / "report/mine.csv").exists() and not (tmp_path / "report/outdated.csv").exists()


def test_a_runs_report_shows_when_a_worker_turned(tmp_path):
    attack = {"name": "wrong_shape", "start": 11}
    job = {"workers": 5, "f": 1, "audit": False, "split": "dirichlet", "steps": 25, "transport": "inprocess"}
    run(job | {"attack": attack}, tmp_path)
    windows = lines(tmp_path / "suspicion.jsonl")
    assert [(window["step"], window["suspicion"][0] == 1) for window in windows] == [
        (10, False),
        (20, True),
        (25, True),
    ]
    write_report(tmp_path)
    assert [row[:5] for row in table(tmp_path, "faults")] == [
        ["0", "rejected", "15", "11", "25"],
        ["", "lowered\\_f", "1", "11", "11"],
    ]
    assert (
        table(tmp_path, "workers")[0][:4] == ["0", "attacker", "10", "15"]
        and (tmp_path / "report/difference.pdf").exists()
    )


def test_a_run_of_format_1_has_a_report(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "runs/stored/format-1", tmp_path / "run")
    assert "It finished after 8 steps" in write_report(tmp_path / "run").read_text()


@pytest.mark.parametrize(
    ("text", "message"), [(None, "neither a run nor"), ("{", "is damaged"), ('{"format": 2}', "Upgrade")]
)
def test_a_folder_that_cannot_be_read_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "grid.json").write_text(text)
    with pytest.raises(QuorumError, match=message):
        write_report(tmp_path)
