"""A liar is caught late, and the run goes back: what a crash then does, and what follows the run."""

import json
import os
import signal
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from quorumsgd import Callback, run
from quorumsgd.record import mlflow as tracking
from tests.commands import events, lines, metrics, summary, until
from tests.fail_safe.faults import recorded_steps
from tests.runs.jobs import cluster, scrape, start_server, start_workers, undisturbed

CLEAN = {"workers": 3, "f": 1, "steps": 70, "checkpoint_every": 7, "eval_every": 5, "optimizer": "adam"}
CLEAN |= {"worker_momentum": 0.9, "model": {"hidden": 8}, "device": "cpu"}
JOB = CLEAN | {"attack": {"name": "sign_flip", "start": 50}}  # caught by step 61, from which every result is audited
IN_PROCESS = JOB | {"transport": "inprocess"}
STEPS = list(range(1, 71))


@cache
def clean_model():
    return undisturbed(CLEAN)


def assert_undone(out):
    result = summary(out)
    assert (result["model_sha256"], result["defence"]) == (clean_model(), "verified")
    assert recorded_steps(out) == STEPS
    (ban,) = json.loads((out / "bans.json").read_text())["bans"]
    assert ban["worker"] == 0 and ban["back_to"] < 50 <= ban["step"]
    assert ban["step"] - 1 - ban["back_to"] <= result["undone_steps"] < ban["step"]
    assert events(out, "undone") and not (out / "undo").exists()


def killed_after(moment):
    """A prelude. The server kills itself when this call first returns after a ban."""
    from quorumsgd.ps import roster
    from quorumsgd.ps.events import EventLog
    from quorumsgd.record.checkpoint import Draft
    from quorumsgd.record.json_lines import JsonLinesFiles

    owner, name = {
        "the ban is written": (roster, "write_bans"),
        "the metrics are cut": (JsonLinesFiles, "went_back"),
        "the event is written": (EventLog, "undone"),
        "the checkpoint is written": (Draft, "commit"),
        "a step is made again": (JsonLinesFiles, "recorded"),
    }[moment]
    call = getattr(owner, name)

    def fatal(*arguments):
        call(*arguments)
        needs_rollback = name in ("commit", "recorded")
        if os.path.exists("out/bans.json") and (not needs_rollback or events(Path("out"), "undone")):
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, fatal)


@pytest.mark.parametrize(
    "moment", ["the metrics are cut", "the event is written", "the checkpoint is written", "a step is made again"]
)
def test_a_run_that_is_killed_in_a_rollback_resumes_to_the_clean_model(commands, tmp_path, moment):
    config = commands.config(**IN_PROCESS)
    assert commands.start("run", config, "--out", "out", prelude=partial(killed_after, moment)).wait() == -9
    run(IN_PROCESS, tmp_path / "out", resume=True)
    assert_undone(tmp_path / "out")


@pytest.mark.parametrize("transport", ["rpc", "grpc"])
def test_a_server_that_is_killed_twice_in_a_rollback_goes_on_with_its_running_workers(commands, tmp_path, transport):
    cluster(commands, **JOB, transport=transport, keys="keys")
    commands.start("keys", "job.yaml").succeeds()
    _, *honest = start_workers(commands, range(3))
    for moment in ("the ban is written", "the event is written"):
        assert start_server(commands, "--resume", prelude=partial(killed_after, moment)).wait() == -9
    assert "steps were undone and made again" in start_server(commands, "--resume").succeeds().output
    assert_undone(tmp_path / "out")
    assert [worker.wait() for worker in honest] == [0, 0]


class Losses(Callback):
    def __init__(self):
        self.kept, self.calls = [], 0

    def went_back(self, done):
        del self.kept[done:]

    def recorded(self, record):
        self.kept.append((record["step"], record["loss"]))
        self.calls += 1


def losses_in(out):
    return [(record["step"], record["loss"]) for record in metrics(out)]


def test_the_files_a_callback_and_tensorboard_have_the_clean_runs_steps_once(tmp_path):
    accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out, losses = tmp_path / "out", Losses()
    run(CLEAN | {"transport": "inprocess", "keep_best": "test_loss"}, tmp_path / "clean")
    result = run(IN_PROCESS | {"keep_best": "test_loss", "tensorboard": True, "callbacks": [losses]}, out)
    assert_undone(out)
    assert losses.kept == losses_in(out) == losses_in(tmp_path / "clean")
    assert losses.calls == 70 + result["undone_steps"]
    assert (out / "best.safetensors").read_bytes() == (tmp_path / "clean/best.safetensors").read_bytes()
    assert [line["step"] for line in lines(out / "suspicion.jsonl")] == STEPS[9::10]
    shown = accumulators.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in shown] == [(step, pytest.approx(loss)) for step, loss in losses.kept]


def test_mlflow_gets_a_new_run_once_steps_that_it_has_are_undone(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(tracking.Mlflow, "closing_seconds", 300)
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setattr(tracking, "SECONDS_BETWEEN_BATCHES", 0)
    out, store = tmp_path / "out", (tmp_path / "store").as_uri()

    def logged():
        return json.loads((out / "mlflow.json").read_text())

    def lie_once_mlflow_has_caught_up(gradient, step):
        if step >= 50:
            until(lambda: (out / "mlflow.json").exists() and logged()["step"] >= 45)
        return -gradient

    attack = {"name": lie_once_mlflow_has_caught_up, "start": 50}
    run(IN_PROCESS | {"attack": attack, "callbacks": [{"name": "mlflow", "uri": store}]}, out)
    client, last = mlflow.MlflowClient(store), logged()["run_id"]
    assert sorted((each.step, each.value) for each in client.get_metric_history(last, "loss")) == losses_in(out)
    runs = {each.info.run_id: each for each in client.search_runs([client.get_run(last).info.experiment_id])}
    assert runs[last].data.params["workers"] == "3" and runs.pop(last).info.status == "FINISHED"
    assert [each.info.status for each in runs.values()] == ["KILLED"]


def test_prometheus_shows_nothing_of_the_undone_steps(commands, tmp_path):
    (address,) = commands.addresses(1)
    out, scrapes = tmp_path / "out", []

    def scraping_loss(outputs, targets):
        if not scrapes and events(out, "undone"):
            scrapes.append(scrape(address))
        return torch.nn.functional.cross_entropy(outputs, targets)

    result = run(IN_PROCESS | {"loss": scraping_loss, "prometheus": address}, out)
    kept = result["workers"][0]["banned"] - 1 - result["undone_steps"]
    assert scrapes[0]["quorumsgd_worker_replies_total", "1"] == kept
    assert ("quorumsgd_accuracy", None) not in scrapes[0] and ("quorumsgd_step", None) not in scrapes[0]
