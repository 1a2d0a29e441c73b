"""Serves a server's latest metrics to Prometheus."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quorumsgd.errors import InputError
from quorumsgd.record.callbacks import Callback, Record


class Prometheus(Callback):
    def __init__(self, host: str, port: int, workers: Callable[[], Sequence[Record]]) -> None:
        self._workers = workers
        self._latest: Record = {}
        self._evaluation: Record = {}
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._http, _ = start_http_server(port, host, registry)
        except (OSError, OverflowError) as error:
            raise InputError(f"prometheus: cannot listen at {host}:{port} ({error}). Choose another address.") from None

    def collect(self) -> Iterator[Metric]:
        for name, value in {**self._evaluation, **self._latest}.items():
            yield GaugeMetricFamily(f"quorumsgd_{name}", f"The latest {name} in metrics.jsonl.", value)
        workers = self._workers()
        for name in ("replies", "rejected", "late", "suspicion"):
            kind = GaugeMetricFamily if name == "suspicion" else CounterMetricFamily
            family = kind(f"quorumsgd_worker_{name}", f"A worker's {name}, as in summary.json.", labels=["rank"])
            for worker in workers:
                family.add_metric([str(worker["rank"])], worker[name])
            yield family

    def went_back(self, done: int) -> None:
        self._latest, self._evaluation = {}, {}

    def stepped(self, record: Record, suspects: Mapping[int, float]) -> None:
        self._latest = record

    def evaluated(self, record: Record) -> None:
        self._evaluation = record

    def ended(self) -> None:
        self._http.shutdown()
        self._http.server_close()
