"""What the old scripts read: the CSV file, and the printed lines. They count steps from 0."""

import logging
from collections.abc import Mapping
from itertools import count
from pathlib import Path

import torch

from quorumsgd.record.callbacks import Callback, Record
from quorumsgd.system.files import writing

log = logging.getLogger("quorumsgd")

PROFILED_STEPS = 10


class OldOutput(Callback):
    def __init__(self, table: Path, epoch: int, acc_freq: int, print_loss: bool, bench: bool) -> None:
        self._table, self._epoch, self._acc_freq = table, epoch, acc_freq
        self._print_loss, self._bench = print_loss, bench
        self._profiler: torch.profiler.profile | None = None
        self._seconds = 0.0

    def started(self, done: int, steps: int, workers: int) -> None:
        with writing(self._table):
            if self._table.exists():
                log.warning(
                    f"the earlier {self._table.name} is now {self._table.rename(unused_path(self._table, 'old'))}."
                )
            self._table.write_text("Epoch,Loss,Accuracy,Time\n")
        if self._bench:
            self._profiler = torch.profiler.profile(acc_events=True)
            self._profiler.start()

    def wants_evaluation(self, step: int) -> bool:
        return _is_due(step, self._epoch) or _is_due(step, self._acc_freq)

    def stepped(self, record: Record, suspects: Mapping[int, float]) -> None:
        if self._print_loss:
            print(f"Iteration {record['step'] - 1}: loss {record['loss']:.4f}", flush=True)
        if self._bench:
            seconds, self._seconds = record["seconds"] - self._seconds, record["seconds"]
            gigabits = (record["bytes_sent"] + record["bytes_received"]) * 8e-9 / seconds
            print(
                f"Iteration {record['step'] - 1}: step time {seconds:.4f} s, bandwidth {gigabits:.3f} Gbit/s",
                flush=True,
            )
            if record["step"] == PROFILED_STEPS:
                self.ended()

    def evaluated(self, record: Record) -> None:
        step, percent = record["step"], 100 * record["accuracy"]
        if _is_due(step, self._acc_freq):
            print(f"Iteration {step - 1}: accuracy {percent:.2f}%, time {record['seconds']:.3f} s", flush=True)
        if _is_due(step, self._epoch):
            with writing(self._table), self._table.open("a") as file:
                file.write(f"{(step - 1) // self._epoch},{record['loss']:.4f},{percent:.2f},{record['seconds']:.3f}\n")

    def ended(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            print(self._profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=15), flush=True)
            self._profiler = None


def _is_due(step: int, every: int) -> bool:
    return every > 0 and (step - 1) % every == 0


def unused_path(table: Path, kind: str) -> Path:
    return next(path for number in count(1) if not (path := table.with_suffix(f".{kind}{number}")).exists())
