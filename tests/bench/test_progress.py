"""Progress never runs backwards without a word: neither a run's step, nor the count of a grid's cells."""

from rich.console import Console

from quorumsgd.bench.record import Cell, record_failure
from quorumsgd.bench.run import CellCount
from quorumsgd.cli.display import LiveDisplay, PlainLines


def step(number, **scores):
    return {"step": number, "loss": 1.0, "replies": 3, **scores}


def printed(capsys):
    return [line.partition("  workers")[0] for line in capsys.readouterr().out.splitlines()]


def test_a_late_evaluation_does_not_take_the_step_back(capsys, monkeypatch):
    monkeypatch.setattr("quorumsgd.cli.display.QUIET_SECONDS", -1)
    display = PlainLines()
    display.started(0, 50, 3)
    display.stepped(step(12), {})
    display.evaluated(step(10, accuracy=0.5))
    assert printed(capsys) == ["step 12/50  loss 1", "step 12/50  loss 1  accuracy 50.0% at step 10"]


def test_a_log_says_when_the_run_goes_back_and_which_steps_come_again(capsys):
    display = PlainLines()
    display.went_back(20)  # as a resume does before it starts
    display.started(20, 50, 3)
    display.stepped(step(34), {})
    display.went_back(20)
    for number in (30, 40):
        display.evaluated(step(number))
    assert printed(capsys) == [
        "going back from step 34 to step 20; the steps after it are made again",
        "step 30/50 (again, up to 34)  loss 1",
        "step 40/50  loss 1",
    ]


def test_a_terminal_keeps_one_bar_at_the_furthest_step_and_drops_an_undone_score(capsys):
    display = LiveDisplay()
    display.started(0, 50, 3)
    try:
        live = display._live
        display.stepped(step(34), {})
        display.evaluated(step(30, accuracy=0.5))
        display.went_back(20)
        display.started(20, 50, 3)  # as after a lost shard
        display.stepped(step(21), {})
        drawn = display._render()
    finally:
        display.ended()
    assert "going back from step 34 to step 20" in capsys.readouterr().out and display._live is live
    Console(width=120).print(drawn)
    text = capsys.readouterr().out
    assert "step 21/50 (again, up to 34)" in text and "accuracy" not in text
    assert next(drawn.renderables[0].columns[0].cells).completed == 34


def test_a_grids_count_goes_on_from_the_cells_that_have_ended(tmp_path):
    cells = [Cell({}, infeasible="too few"), *(Cell({}, name) for name in ("failed", "shared", "shared", "stopped"))]
    (tmp_path / "failed").mkdir()
    record_failure(tmp_path / "failed", "no luck")
    endings = {tmp_path / "failed": "finished", tmp_path / "stopped": "missing", tmp_path / "shared": "finished"}
    count = CellCount(cells, tmp_path, endings)
    positions = [count.after(folder, status).rpartition(",")[0] for folder, status in endings.items()]
    assert positions == ["[2/5, retry 1 of 1", "[2/5", "[4/5"]
