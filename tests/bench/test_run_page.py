"""A run's page, from folders as a job leaves them while it runs."""

import json

import pytest

from quorumsgd import QuorumError
from quorumsgd.bench.report import write_report
from quorumsgd.bench.report.run_page import run_page
from quorumsgd.bench.report.run_state import RunState
from quorumsgd.record.bans import Ban, write_bans
from quorumsgd.record.lock import locked
from quorumsgd.record.sites import write_sites

VERIFIED = {"rule": "auto", "audit": {"replies": 1}, "workers": 3, "f": 2, "steps": 50}


def write_run(folder, steps, events=(), config=VERIFIED, banned=0):
    """Each file of lines ends in half a line."""
    (folder / "config.yaml").write_text(json.dumps(config))
    metrics = [{"step": step, "loss": 1 / step, "banned": banned, "test_loss": step, "mae": 2.5} for step in steps]
    happened = [dict(zip(("step", "worker", "kind", "detail"), event, strict=True)) for event in events]
    for name, records in (("metrics.jsonl", metrics), ("events.jsonl", happened)):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records) + '{"step": 99, "lo')


def parts_of(page):
    return {part.name: part for parts in page.sections.values() for part in parts}


def texts(part):
    return [list(map(str, row)) for row in part.table.rows]


def test_the_report_of_a_running_job_says_so_and_changes_none_of_its_files(tmp_path):
    write_run(tmp_path, range(1, 8), [(3, 1, "rejected", "<b>bold</b>")])
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    with locked(tmp_path, wait=0):
        page = write_report(tmp_path).read_text()
    assert "still going, at step 7 of 50" in page and "&lt;b&gt;bold" in page and "<b>bold" not in page
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before}
    assert {path.name for path in set(tmp_path.iterdir()) - set(before)} == {"report", "report.html"}
    stopped = run_page(tmp_path)
    assert "no job is running" in stopped.warning
    assert texts(parts_of(stopped)["scores"]) == [["test loss", "7"], ["test mae", "2.5"]]


def test_a_job_that_has_made_no_step_has_a_report_and_a_mere_config_has_none(tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(VERIFIED))
    with pytest.raises(QuorumError, match="neither a run nor"):
        write_report(tmp_path)
    with locked(tmp_path, wait=0):
        assert "still going, at step 0 of 50" in write_report(tmp_path).read_text()
        with pytest.raises(QuorumError, match="holds one run"):
            write_report(tmp_path, "f1")


def test_steps_that_a_ban_undoes_are_left_out_before_the_job_has_removed_them(tmp_path):
    events = [(30, 1, "banned", "first"), (9, 0, "banned", "second")]  # the second came after the first's rollback
    write_run(tmp_path, range(1, 9), events, banned=1)
    write_bans(tmp_path, {1: Ban(30, back_to=2), 0: Ban(9, back_to=5)})
    page = run_page(tmp_path)
    assert "at step 5 of 50" in page.warning and "undoes the steps after step 5" in page.warning
    assert texts(parts_of(page)["bans"]) == [["0", "9", "second"], ["1", "30", "first"]]
    write_run(tmp_path, range(1, 8), [*events, (9, None, "undone", "steps 6 to 8")], banned=2)
    warning = run_page(tmp_path).warning
    assert "at step 7 of 50" in warning and "At step 9 a worker was banned, so the run makes earlier" in warning


def test_metrics_that_were_cut_while_they_were_read_have_each_step_once(tmp_path):
    write_run(tmp_path, [1, 2, 3, 4, 2, 3])
    assert [record["step"] for record in RunState.read(tmp_path).metrics] == [1, 2, 3]


def test_a_lost_shard_is_listed_and_marked_in_the_curves(tmp_path):
    write_run(tmp_path, range(1, 5), [(8, None, "shard_lost", "shard 1 was lost")])
    page = run_page(tmp_path)
    assert "At step 8 a shard was lost" in page.warning
    assert texts(parts_of(page)["undone"]) == [["8", "a lost shard", "shard 1 was lost"]]
    figure = next(parts_of(page)["curves"].pages())
    assert list(figure.axes[0].lines[-1].get_xdata()) == [8, 8]
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["a lost shard"]


def test_the_vote_and_each_sites_scores_are_shown(tmp_path):
    write_run(tmp_path, [1], [(1, None, "voted", "the plain model leads")], VERIFIED | {"audit": None})
    plain, guarded = {"accuracy": 0.9, "=x": 2.0}, {"accuracy": 0.5, "=x": 1.0}
    site = {"scores": plain, "scored_at": 1, "plain_scores": plain, "guarded_scores": guarded, "ballot": "gain"}
    write_sites(tmp_path, {"chosen": "plain", "chosen_since": "site 0 gains"}, [site, {"scores": None}])
    parts = parts_of(run_page(tmp_path))
    assert parts["vote"].caption == "So far the plain model is chosen, since site 0 gains."
    assert texts(parts["vote"]) == [["1", "the plain model leads"]] and "bans" not in parts
    assert texts(parts["sites"])[0] == ["0", "1", "50.0", "90.0", "1.000", "2.000", "gains from the plain model"]


def test_a_half_written_picture_gives_way_to_the_one_before(tmp_path):
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/step-1.png").write_bytes(b"\x89PNG IEND\xaeB`\x82")
    (tmp_path / "samples/step-2.png").write_bytes(b"\x89PNG")
    assert parts_of(run_page(tmp_path))["samples"].caption == "From step-1.png."
