"""The user's data function with `rank`. A worker's rank gives (train, test), and None the central test set, if any."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from quorumsgd.data.samples import Samples, check_labels
from quorumsgd.data.sources import Source
from quorumsgd.data.stream import Stream
from quorumsgd.data.survey.agreement import Agreement, Disagreement
from quorumsgd.data.survey.batch_form import NOT_TENSORS, MadeUpSamples, dimensions_in, form_of
from quorumsgd.data.survey.sites import Sites, Summaries, class_count
from quorumsgd.data.survey.summary import Name, Summary, tallied_numbers, target_facts
from quorumsgd.data.target_moments import target_columns
from quorumsgd.data.user import STREAM_HEAD, UserSamples, class_labels, samples_of, sources_of
from quorumsgd.errors import InputError

log = logging.getLogger("quorumsgd")


class Site(NamedTuple):
    source: Source
    train: UserSamples  # of a stream, its head
    test: Source | None


@dataclass
class FunctionSites(Sites):
    load: Callable[[int | None], Any]
    name: str
    regression: bool
    _opened: dict[int, Site] = field(default_factory=dict)

    @property
    def has_central_test(self) -> bool:
        return isinstance(self._for_server, UserSamples)

    def is_here(self, rank: int) -> bool:
        try:
            self._site(rank)
        except InputError as error:
            log.info(f"the data of worker {rank} is not on this host: {error}")
            return False
        return True

    def check(self, rank: int | None) -> None:
        if rank is None:
            self._central_labels()
        else:
            self._site(rank)

    def summary(self, rank: int, has_central_test: bool) -> Summary:
        site = self._site(rank)
        test = None if has_central_test or site.test is None else samples_of(site.test, None)
        summary = self._summarise(site.train, test)
        return summary.model_copy(update={"samples": None}) if site.source.is_stream else summary

    def agree(self, summaries: Summaries, f: int) -> Agreement:
        """A function that was written for sites alone may well fail for None."""
        agreement, failure = super().agree(summaries, f), self._for_server
        if isinstance(failure, InputError):
            if not agreement.has_own_tests:
                raise InputError(f"{failure}\nFor the rank None, return (None, test), or None.") from failure
            log.warning(f"the sites test on their own samples, since for the rank None {failure}. Return None for it.")
        return agreement

    def _summarise(self, train: UserSamples, test: UserSamples | None) -> Summary:
        labels, (form, shape) = None if self.regression else class_labels(train), form_of(train)
        if labels is None:
            facts = target_facts(target_columns(train))
        else:
            tested = None if test is None else class_labels(test)
            facts = {"labels": tallied_numbers(labels if tested is None else np.append(labels, tested), labels)}
        return Summary(samples=len(train), form=form, shape=shape, has_tests=bool(test), **facts)

    def _central_summary(self) -> Summary:
        return self._summarise(self._central(), None)

    def _central_labels(self) -> Collection[Name]:
        has_classes = self.has_central_test and not self.regression
        labels = class_labels(self._central()) if has_classes else None
        return () if labels is None else np.unique(labels).tolist()

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        classes = None if names is None else class_count(summaries, f, names, self._central_labels())
        return {"classes": classes, "notes": {}, "shape": _usual_shape(summaries, f)}

    def _own(self, rank: int, agreement: Agreement, has_central_test: bool) -> tuple[Samples, Samples | None]:
        source, train, testing = self._site(rank)
        test = None if has_central_test or testing is None else samples_of(testing, None)
        if agreement.sites and (form := form_of(train)[0]) != agreement.form:
            raise InputError(f"data: worker {rank} has {form}, and the sites have agreed on {agreement.form}. Mend it.")
        for samples in (train, test):
            if samples and agreement.classes is not None and samples.labels is not None:
                check_labels(samples.labels, agreement.classes, f"worker {rank}'s data")
        return Stream(source, train, train.collated, False) if source.is_stream else train, test or None

    def _central(self, agreement: Agreement | None = None) -> UserSamples:
        assert isinstance(self._for_server, UserSamples)
        return self._for_server

    def _made_up(self, agreement: Agreement) -> Samples:
        if agreement.form != NOT_TENSORS:
            return MadeUpSamples(agreement)
        if self.is_here(0):
            return self._site(0).train
        raise Disagreement(
            f"data {self.name} has {NOT_TENSORS}, so the server cannot make up any to try the model on.\n"
            "For the rank None, return (None, test) with a few samples."
        )

    @cached_property
    def _for_server(self) -> UserSamples | InputError | None:
        try:
            loaded = self.load(None)
        except InputError as error:
            return error
        testing = sources_of(loaded, self.name)[1]
        samples = None if testing is None else samples_of(testing, None)
        if samples is not None and not len(samples):
            raise InputError(f"data {self.name} has no test samples. Give it at least one.")
        return samples

    def _site(self, rank: int) -> Site:
        if rank not in self._opened:
            training, testing = sources_of(self.load(rank), self.name)
            if training is None:
                raise InputError(f"data {self.name} returned no training data for worker {rank}. Return (train, test).")
            train = samples_of(training, STREAM_HEAD)
            if not len(train):
                raise InputError(f"data {self.name} has no training samples for worker {rank}. Give it some.")
            self._opened[rank] = Site(training, train, testing)
        return self._opened[rank]


def _usual_shape(summaries: Summaries, f: int) -> list[int]:
    """Take the commonest if it is surely an honest site's. Padded batches differ, and then one in the middle serves."""
    dimensions = dimensions_in(next(iter(summaries.values())).form)
    shapes = [tuple(summary.shape) for summary in summaries.values() if len(summary.shape) == dimensions]
    commonest, count = Counter(shapes).most_common(1)[0]
    return list(commonest if count > f else sorted(shapes, key=sum)[(len(shapes) - 1) // 2])
