"""Private data in files: a path for each site, and where its test samples come from."""

import os
from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from quorumsgd.data.own_files import hold_out, names_rank, path_of
from quorumsgd.data.samples import Divisible, Indices, Samples
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.sites import Sites
from quorumsgd.data.survey.summary import Name, Summary
from quorumsgd.errors import InputError

Content = TypeVar("Content")  # of a file, before the agreement gives it a meaning
Trained = Callable[[int], Indices]  # which of so many samples are for training


@dataclass
class SiteFiles(Sites, Generic[Content]):
    path: Path
    test: Path | None
    test_fraction: float
    regression: bool

    def __post_init__(self) -> None:
        self._opened: dict[Path, Content] = {}  # between a site's summary and its samples

    @abstractmethod
    def _read(self, path: Path, is_test: bool) -> Content: ...

    @abstractmethod
    def _summarise(self, content: Content, trained: Trained) -> Summary: ...

    @abstractmethod
    def _labels(self, content: Content) -> Collection[Name]: ...

    @abstractmethod
    def _samples(self, content: Content, agreement: Agreement) -> Divisible: ...

    def _tests_inside(self, path: Path) -> Content | None:
        """Some kinds of file can hold test samples beside those for training."""
        return None

    @property
    def has_central_test(self) -> bool:
        return self.test is not None and not names_rank(self.test)

    def is_here(self, rank: int) -> bool:
        return os.path.exists(path_of(self.path, rank))

    def check(self, rank: int | None) -> None:
        if rank is not None:
            self._training(rank)
        elif self.has_central_test:
            self._central_labels()

    def summary(self, rank: int, has_central_test: bool) -> Summary:
        training = self._training(rank)
        if has_central_test:
            return self._summarise(training, np.arange)
        testing = self._testing(rank)
        if testing is None:
            summary = self._summarise(training, lambda count: self._held_out(count, rank)[0])
            return summary.model_copy(update={"has_tests": True})
        summary = self._summarise(training, np.arange)
        labels = None
        if summary.labels is not None:
            labels = list((dict.fromkeys(self._labels(testing), 0) | dict(summary.labels)).items())
        return summary.model_copy(update={"has_tests": True, "labels": labels})

    def _own(self, rank: int, agreement: Agreement, has_central_test: bool) -> tuple[Samples, Samples | None]:
        samples = self._samples(self._training(rank), agreement)
        del self._opened[path_of(self.path, rank)]
        if has_central_test:
            return samples, None
        testing = self._testing(rank)
        if testing is not None:
            return samples, self._samples(testing, agreement)
        trained, tested = self._held_out(len(samples), rank)
        return samples.some(trained), samples.some(tested)

    def _central_summary(self) -> Summary:
        return self._summarise(self._central_content, np.arange)

    def _central_labels(self) -> Collection[Name]:
        return self._labels(self._central_content)

    def _central(self, agreement: Agreement) -> Samples:
        return self._samples(self._central_content, agreement)

    @cached_property
    def _central_content(self) -> Content:
        assert self.test is not None
        if not os.path.exists(self.test):
            raise InputError(
                f"data: cannot read {self.test}: it does not exist. "
                "Mend data.test, or remove it, and each site tests on samples of its own."
            )
        return self._read(self.test, is_test=True)

    def _training(self, rank: int) -> Content:
        path = path_of(self.path, rank)
        if path not in self._opened:
            self._opened[path] = self._read(path, is_test=False)
        return self._opened[path]

    def _testing(self, rank: int) -> Content | None:
        if self.test is None:
            return self._tests_inside(path_of(self.path, rank))
        return self._read(path_of(self.test, rank), is_test=True)

    def _held_out(self, count: int, rank: int) -> tuple[Indices, Indices]:
        return hold_out(count, self.test_fraction, path_of(self.path, rank))
