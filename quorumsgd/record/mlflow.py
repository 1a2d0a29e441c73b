import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quorumsgd.errors import InputError, cause, reading
from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.record.json_lines import METRICS, records_in
from quorumsgd.record.migrations import upgraded_mlflow_record
from quorumsgd.registry import CALLBACKS
from quorumsgd.system.files import write_text

log = logging.getLogger("quorumsgd")

FORMAT = 1
MLFLOW = "mlflow.json"
MOST_IN_A_BATCH, SECONDS_BETWEEN_BATCHES = 900, 10
LONGEST_PARAMETER = 500
SQLITE = "sqlite:///"
RETRIES = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"  # by default they take four minutes, and the next batch is a retry anyway


@CALLBACKS.register("mlflow", extra="mlflow")
class Mlflow(Callback):
    """Logs the config and every metric to MLflow, at `uri` or else `MLFLOW_TRACKING_URI`. A resume keeps its run.

    It sends from `metrics.jsonl`, and notes how far it has got, so that neither an outage nor a crash loses a step.
    MLflow cannot take a metric back, so once steps that it has are undone, it gets all steps as a new run.
    """

    def __init__(
        self, folder: Path, config: Mapping[str, Any], experiment: str = "quorumsgd", uri: str | None = None
    ) -> None:
        self._folder, self._config, self._experiment = folder, config, experiment
        stored: dict[str, Any] = {"run_id": None, "has_parameters": False, "step": 0, "store": None}
        if (folder / MLFLOW).exists():
            with reading(folder / MLFLOW, "Delete it, and MLflow gets all steps as a new run."):
                stored = upgraded_mlflow_record(json.loads((folder / MLFLOW).read_bytes()))
        self._client = _client(uri, stored["store"])
        self._run: str | None = stored["run_id"]
        self._last_sent = stored["step"]
        self._has_parameters = stored["has_parameters"]
        self._offset = 0  # in metrics.jsonl, before which there is nothing to send
        self._began = time.time()  # when the run's `seconds` were 0
        self._tried_at = -math.inf
        self._status = "KILLED"
        self._is_open = self._has_warned = self._has_begun = False
        self._undone_runs: list[str] = []  # that MLflow still takes for running
        self._sets_retries = RETRIES not in os.environ
        os.environ.setdefault(RETRIES, "2")

    def went_back(self, done: int) -> None:
        if self._has_begun and self._run is not None and done < self._last_sent:
            self._undone_runs.append(self._run)
            self._run, self._last_sent = None, 0
            self._is_open = self._has_parameters = False
            self._save()
        self._last_sent, self._offset = min(self._last_sent, done), 0
        self._has_begun = True

    def recorded(self, record: Record) -> None:
        self._began = min(self._began, time.time() - record["seconds"])
        if time.monotonic() - self._tried_at < SECONDS_BETWEEN_BATCHES:
            return
        try:
            self._send()
        except Exception as error:
            if not self._has_warned:
                log.warning(f"MLflow fails with {cause(error)}\nThe run goes on, and MLflow catches up once it works.")
            self._has_warned = True
        self._tried_at = time.monotonic()

    def finished(self, summary: Record) -> None:
        self._status = "FINISHED" if summary["status"] == "finished" else "FAILED"

    def ended(self) -> None:
        try:
            self._send()
            self._client.set_terminated(self._run, self._status)
        except Exception as error:
            log.warning(
                f"MLflow lacks all after step {self._last_sent}, since it fails with {cause(error)}\n"
                "Once it works, run the same command with --resume to send the rest."
            )
        finally:
            if self._sets_retries:
                os.environ.pop(RETRIES, None)

    def _send(self) -> None:
        if not self._is_open:
            self._open_run()
        for metrics, offset in self._batches():
            self._client.log_batch(self._run, metrics=metrics)
            self._last_sent, self._offset = metrics[-1].step, offset
            self._save()

    def _batches(self) -> Iterator[tuple[list[Any], int]]:
        """Yield the metrics that MLflow lacks, and where each batch ends in the file."""
        from mlflow.entities import Metric

        metrics: list[Any] = []
        offset = self._offset
        with (self._folder / METRICS).open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written
                    break
                offset += len(line)
                for record in records_in([line]):
                    metrics += [Metric(*fields) for fields in self._unsent(record)]
                if len(metrics) > MOST_IN_A_BATCH:
                    yield metrics, offset
                    metrics = []
        if metrics:
            yield metrics, offset

    def _unsent(self, record: dict[str, Any]) -> list[tuple[str, float, int, int]]:
        step = record.pop("step")
        if step <= self._last_sent:
            return []
        milliseconds = int(1000 * (self._began + record["seconds"]))
        numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
        return [(name, float(value), milliseconds, step) for name, value in numbers.items()]

    def _open_run(self) -> None:
        from mlflow.entities import Param

        if self._run is None:
            known = self._client.get_experiment_by_name(self._experiment)
            experiment_id = known.experiment_id if known else self._client.create_experiment(self._experiment)
            self._run = str(self._client.create_run(experiment_id, run_name=self._folder.name).info.run_id)
            self._save()
        else:
            self._client.update_run(self._run, "RUNNING")
        if not self._has_parameters:
            keys = self._config.keys() - {"callbacks"}  # whose uri may hold a password
            parameters = [Param(key, str(self._config[key])[:LONGEST_PARAMETER]) for key in keys]
            self._client.log_batch(self._run, params=parameters)
            self._has_parameters = True
            self._save()
        while self._undone_runs:
            self._client.set_terminated(self._undone_runs.pop(), "KILLED")
        self._is_open = True

    def _save(self) -> None:
        facts = {"run_id": self._run, "has_parameters": self._has_parameters, "step": self._last_sent}
        facts["store"] = _absolute_store(self._client.tracking_uri)
        write_text(self._folder / MLFLOW, json.dumps({"format": FORMAT, **facts}))


def _absolute_store(uri: str) -> str | None:
    """Return where a SQLite file is, wherever a resume starts. Any other address may hold a password."""
    return SQLITE + os.path.abspath(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def _client(uri: str | None, earlier_store: str | None) -> Any:
    """It opens a database, but asks no server yet."""
    from mlflow import MlflowClient, get_tracking_uri

    try:
        uri = uri or get_tracking_uri()
        if earlier_store and uri.startswith(SQLITE) and os.path.exists(earlier_store.removeprefix(SQLITE)):
            uri = earlier_store
        return MlflowClient(uri)
    except Exception as error:
        raise InputError(
            f"MLflow cannot open its store: {cause(error)}\n"
            "Mend its uri or MLFLOW_TRACKING_URI. For SQLite, run: pip install 'quorumsgd[mlflow]'"
        ) from error
