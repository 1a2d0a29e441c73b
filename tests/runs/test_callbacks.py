"""Callbacks that are slow, stuck or broken, and MLflow through an outage."""

import json
import socket
import sqlite3
import sys
from threading import Event

import pytest

from quorumsgd import Callback, QuorumError, run
from quorumsgd.record import background_callback
from quorumsgd.record import mlflow as tracking
from tests.commands import metrics, until

JOB = {"transport": "inprocess", "device": "cpu", "workers": 2, "steps": 8, "eval_every": 2, "checkpoint_every": 4}
STEPS = [*range(1, 9)]


class Held(Callback):
    """It stays in its first `recorded` until `is_free` says so."""

    closing_seconds = 300

    def __init__(self, is_free):
        self.is_free, self.seen = is_free, []

    def recorded(self, record):
        until(self.is_free)
        self.seen.append(record["step"])

    def finished(self, summary):
        self.seen.append(summary["status"])


@pytest.fixture
def released():
    event = Event()
    yield event
    event.set()


def test_training_and_its_files_do_not_wait_for_a_callback_which_then_gets_all_in_order(tmp_path):
    job, held = JOB | {"keep_best": "accuracy"}, Held((tmp_path / "held/summary.json").exists)
    followed, alone = run(job | {"callbacks": [held]}, tmp_path / "held"), run(job, tmp_path / "alone")
    assert held.seen == [*STEPS, "finished"] and followed["model_sha256"] == alone["model_sha256"]
    assert (tmp_path / "held/best.safetensors").read_bytes() == (tmp_path / "alone/best.safetensors").read_bytes()
    assert [line["step"] for line in metrics(tmp_path / "held")] == STEPS


def test_a_stuck_callback_is_left_behind_and_holds_up_no_other(released, caplog):
    stuck, other = Held(released.is_set), Held(lambda: True)
    stuck.closing_seconds = 0.3
    assert run(JOB | {"callbacks": [stuck, other]})["status"] == "finished"
    assert other.seen == [*STEPS, "finished"] and "is still in recorded" in caplog.text
    assert "did not get these calls: 7 of recorded, 1 of finished" in caplog.text


def test_calls_beyond_the_limit_are_skipped_and_counted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(background_callback, "MOST_WAITING", 3)
    held = Held((tmp_path / "summary.json").exists)
    run(JOB | {"callbacks": [held]}, tmp_path)
    *steps, last = held.seen
    assert len(steps) <= 1 + 3 and steps == sorted(steps) and last == "finished"
    assert f"did not get these calls: {8 - len(steps)} of recorded." in caplog.text


def test_a_callback_that_is_never_built_or_never_answers_holds_up_nothing(released, monkeypatch, caplog):
    class Starting(Callback):
        def __init__(self):
            released.wait()

        def recorded(self, record): ...

    class Pondering(Callback):
        def wants_evaluation(self, step):
            return released.wait()

    monkeypatch.setattr(Callback, "closing_seconds", 0.1)
    monkeypatch.setattr(background_callback, "ANSWER_SECONDS", 0.1)
    assert run(JOB | {"callbacks": [Pondering]})["status"] == "finished"
    assert caplog.text.count("too slow in wants_evaluation") == 1
    monkeypatch.setattr(background_callback, "START_SECONDS", 0.1)
    assert run(JOB | {"callbacks": [Starting]})["status"] == "finished"
    assert "is still in __init__" in caplog.text and "8 of recorded" in caplog.text


def test_a_callback_has_one_thread_and_may_ask_for_evaluations(tmp_path, monkeypatch):
    class Table(Callback):
        def __init__(self, folder):
            self.database = sqlite3.connect(folder / "steps.db", isolation_level=None)
            self.database.execute("create table steps (step)")

        def wants_evaluation(self, step):
            return step == 3

        def evaluated(self, record):
            self.database.execute("insert into steps values (?)", [record["step"]])

    monkeypatch.setattr(background_callback, "ANSWER_SECONDS", 300)
    run(JOB | {"callbacks": [Table]}, tmp_path)
    assert [step for (step,) in sqlite3.connect(tmp_path / "steps.db").execute("select * from steps")] == [
        2,
        3,
        4,
        6,
        8,
    ]


def test_failures_are_counted_and_one_in_building_refuses_the_run(caplog):
    class Leaving(Callback):
        def __init__(self, fails=False):
            if fails:
                raise OSError("no such project")

        def recorded(self, record):
            sys.exit(1)

    assert run(JOB | {"callbacks": [Leaving]})["status"] == "finished"
    assert "has failed in these calls: 8 of recorded" in caplog.text
    with pytest.raises(QuorumError, match="no such project"):
        run(JOB | {"callbacks": [{"name": Leaving, "fails": True}]})


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(tracking.Mlflow, "closing_seconds", 300)
    import mlflow

    return mlflow


def logged_steps(client, out):
    logged = json.loads((out / "mlflow.json").read_text())["run_id"]
    assert client.get_run(logged).info.status == "FINISHED" and client.get_run(logged).data.params["workers"] == "2"
    return sorted(each.step for each in client.get_metric_history(logged, "loss"))


def test_the_manuals_example_logs_to_mlflows_default_store(mlflow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(JOB | {"callbacks": [{"name": "mlflow", "experiment": "digits"}]}, tmp_path / "out")
    assert logged_steps(mlflow.MlflowClient(), tmp_path / "out") == STEPS


def test_a_resume_from_another_folder_finds_the_same_sqlite_file(mlflow, tmp_path, monkeypatch):
    job = JOB | {"callbacks": [{"name": "mlflow", "uri": "sqlite:///relative.db"}]}
    monkeypatch.chdir(tmp_path)
    run(job | {"steps": 2}, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    run(job, tmp_path / "out", resume=True)
    assert logged_steps(mlflow.MlflowClient(f"sqlite:///{tmp_path}/relative.db"), tmp_path / "out") == STEPS
    assert not (tmp_path / "out/relative.db").exists()


def test_a_resume_sends_what_an_outage_has_kept_from_mlflow(mlflow, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(tracking.RETRIES, "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    out, store = tmp_path / "out", (tmp_path / "store").as_uri()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"name": "mlflow", "uri": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert run(JOB | {"callbacks": [down]}, out)["status"] == "finished"
    assert "MLflow lacks all after step 0" in caplog.text
    monkeypatch.setattr(tracking, "MOST_IN_A_BATCH", 30)
    run(JOB | {"callbacks": [{"name": "mlflow", "uri": store}]}, out, resume=True)
    assert logged_steps(mlflow.MlflowClient(store), out) == STEPS


def test_mlflow_catches_up_within_the_run(mlflow, tmp_path, monkeypatch, caplog):
    log_batch, tries = mlflow.MlflowClient.log_batch, []

    def failing_at_times(*arguments, **keywords):
        tries.append(None)
        if len(tries) in (1, 3, 4):  # the parameters, and then twice the first metrics
            raise ConnectionError("the server is down")
        return log_batch(*arguments, **keywords)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", failing_at_times)
    monkeypatch.setattr(tracking, "SECONDS_BETWEEN_BATCHES", 0)
    out, store = tmp_path / "out", (tmp_path / "store").as_uri()
    run(JOB | {"callbacks": [{"name": "mlflow", "uri": store}]}, out)
    assert logged_steps(mlflow.MlflowClient(store), out) == STEPS and caplog.text.count("the server is down") == 1


def test_an_mlflow_run_that_noted_no_step_gets_each_step_once(mlflow, tmp_path):
    out, store = tmp_path / "out", (tmp_path / "store").as_uri()
    job = JOB | {"callbacks": [{"name": "mlflow", "uri": store}]}
    run(job | {"steps": 4}, out)
    logged = json.loads((out / "mlflow.json").read_text())["run_id"]
    (out / "mlflow.json").write_text(json.dumps({"format": 1, "run_id": logged}))
    run(job, out, resume=True)
    assert logged_steps(mlflow.MlflowClient(store), out) == STEPS
