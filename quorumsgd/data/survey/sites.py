"""Private data before the sites have agreed on it: how a site sums it up, and how summaries become an agreement."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from quorumsgd.data.samples import NO_CENTRAL_TEST, Data, Moments, Samples
from quorumsgd.data.stream import Stream
from quorumsgd.data.survey.agreement import MOST_AGREEMENT_BYTES, Agreement, Counts, Disagreement
from quorumsgd.data.survey.claims import WIDEST, Scale, all_names, common_claim, minority, most_names, pooled_scale
from quorumsgd.data.survey.summary import MOST_CLASSES, Name, Summary, in_order_of_classes
from quorumsgd.data.target_moments import moments_of
from quorumsgd.errors import printable, shown
from quorumsgd.system.files import strict_json

log = logging.getLogger("quorumsgd")

Summaries = Mapping[int, Summary]  # by rank
TARGETS_REACH = 100  # times the usual sites' deviation


class Sites(ABC):
    """A central test set is the server's. Where there is none, each site has test samples of its own."""

    regression: bool

    @property
    @abstractmethod
    def has_central_test(self) -> bool:
        """Only a server can tell."""

    @abstractmethod
    def is_here(self, rank: int) -> bool:
        """Whether this host has a site's data."""

    @abstractmethod
    def check(self, rank: int | None) -> None:
        """Raise if a site's data cannot be read, or for None the central test set."""

    @abstractmethod
    def summary(self, rank: int, has_central_test: bool) -> Summary: ...

    @abstractmethod
    def _central_summary(self) -> Summary: ...

    @abstractmethod
    def _central_labels(self) -> Collection[Name]: ...

    @abstractmethod
    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        """Return an agreement's `classes` and `notes`, and whatever else depends on the kind of data."""

    @abstractmethod
    def _own(self, rank: int, agreement: Agreement, has_central_test: bool) -> tuple[Samples, Samples | None]:
        """Return a site's training and test samples. Raise if they do not fit the agreement."""

    @abstractmethod
    def _central(self, agreement: Agreement) -> Samples: ...

    @abstractmethod
    def _made_up(self, agreement: Agreement) -> Samples: ...

    def _finished(self, data: Data) -> Data:
        return data

    def agree(self, summaries: Summaries, f: int) -> Agreement:
        """The classes of a central test set count too, since the server has to score them."""
        summaries = dict(sorted(summaries.items()))
        tested = self._central_labels() if self.has_central_test else ()
        agreement = self._agreed(summaries, minority(f, len(summaries)), tested)
        counts = {rank: _counts(summary, agreement) for rank, summary in summaries.items()}
        _warn_of_untrained(agreement, counts.values())
        return agreement.model_copy(update={"sites": list(summaries), "counts": counts})

    def agree_by_test_set(self) -> Agreement:
        return self._agreed({0: self._central_summary()}, 0, ())

    def on_server(self, agreement: Agreement) -> Data:
        """Also for a host that runs the whole job. It opens no site's data until that is asked for."""
        if self.has_central_test:
            return self._data(agreement, self._central(agreement), None)
        return self._data(agreement, self._made_up(agreement), NO_CENTRAL_TEST)

    def at_site(self, agreement: Agreement, rank: int, test_digest: str) -> Data:
        """The site's own samples stand in for the server's."""
        return self._data(agreement, rank, test_digest)

    def _data(self, agreement: Agreement, tried: Samples | int, test_digest: str | None) -> Data:
        has_central_test = test_digest != NO_CENTRAL_TEST
        own = cache(lambda rank: self._own(rank, agreement, has_central_test))

        def own_test(rank: int) -> Samples:
            samples = own(rank)[1]
            if samples is None:
                raise Disagreement(f"data: worker {rank} has no test samples, and the other sites have. Give it some.")
            return samples

        samples = tried if isinstance(tried, Samples) else own(tried)[0]
        data = Data(
            None,
            samples.head if isinstance(samples, Stream) else samples,
            agreement.classes,
            lambda rank: own(rank)[0],
            agreement.notes,
            test_digest,
            has_test=has_central_test,
            target_moments=agreement.target_moments,
            agreement=agreement,
        )
        return self._finished(replace(data, own_test=own_test) if agreement.has_own_tests else data)

    def _agreed(self, summaries: Summaries, f: int, tested: Collection[Name]) -> Agreement:
        def unlike(one: int, other: int) -> str:
            forms = [printable(summaries[rank].form, 300) for rank in (one, other)]
            return f"worker {one} has {forms[0]}, but worker {other} has {forms[1]}. Give all sites one kind of sample."

        form = common_claim({rank: summary.form for rank, summary in summaries.items()}, f, unlike)
        fitting = {rank: summary for rank, summary in summaries.items() if summary.form == form}
        f = minority(f, len(fitting))
        labelled = [[name for name, _ in each.labels] for each in fitting.values() if each.labels is not None]
        are_classes = len(fitting) - len(labelled) <= f
        names = in_order_of_classes({*all_names(labelled, f), *tested}) if are_classes else None
        terms: dict[str, Any] = {
            "form": form,
            "is_binary": sum(not each.is_binary for each in fitting.values()) <= f,
            "has_own_tests": sum(each.has_tests for each in fitting.values()) > f,
            "target_moments": _target_moments(fitting, f) if self.regression and names is None else None,
        }
        agreement = Agreement(**terms | self._terms(fitting, f, names))
        if len(strict_json(agreement.for_sites())) > MOST_AGREEMENT_BYTES:
            raise Disagreement("data: the sites have too many columns, categories and classes to list. Use fewer.")
        return agreement


def sizes_of(summaries: Summaries) -> dict[int, int]:
    return {rank: summary.samples or 1 for rank, summary in summaries.items()}


def class_count(summaries: Summaries, f: int, names: Collection[Name], tested: Collection[Name]) -> int:
    """For classes that are numbered from 0."""

    def count(labels: Collection[Name], limit: int = MOST_CLASSES) -> int:
        return 1 + max((label for label in labels if isinstance(label, int) and 0 <= label < limit), default=0)

    limit = most_names([count([name for name, _ in each.labels or ()]) for each in summaries.values()], f)
    return max(count(names, limit), count(tested))


def check_spelled_alike(summaries: Summaries, names: Collection[Name]) -> None:
    """For data whose classes go by their exact names."""
    holders = [{name for name, _ in summary.labels or ()} for summary in summaries.values()]
    first: dict[str, Name] = {}
    for name in names:
        other = first.setdefault(str(name).strip().casefold(), name)
        if other != name and not any({name, other} <= held for held in holders):
            pair = f"{shown(other)} and {shown(name)}"
            raise Disagreement(f"data: the sites have the classes {pair}. Spell a class alike at all of them.")


def target_scales(summaries: Summaries, f: int) -> list[Scale]:
    """Return one for each column of the targets."""
    width = Counter(len(summary.targets) for summary in summaries.values()).most_common(1)[0][0]
    targets = {rank: summary.targets for rank, summary in summaries.items() if len(summary.targets) == width}
    scales = []
    for column in range(width):
        claims = ((rank, spreads[column]) for rank, spreads in targets.items())
        scale = pooled_scale({rank: spread for rank, spread in claims if spread}, sizes_of(summaries), f)
        if scale.far:
            log.warning(
                f"the targets of {workers_named(scale.far)} lie far from the other sites', so they do not set the "
                "targets' scale. Check their units, or set scale_targets to the mean and the std of all."
            )
        # Targets cannot be compressed. So meet the far sites part of the way, where one scale can serve both.
        is_within_reach = bool(scale.far) and scale.std_of_all <= TARGETS_REACH * scale.std
        scales.append(scale._replace(std=WIDEST * scale.std) if is_within_reach else scale)
    return scales


def workers_named(ranks: Collection[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:10])) + (f" and {len(ranks) - 10} more" if len(ranks) > 10 else "")
    return f"worker {listed}" if len(ranks) == 1 else f"workers {listed}"


def _target_moments(summaries: Summaries, f: int) -> Moments | None:
    scales = target_scales(summaries, f)
    return moments_of([scale.mean for scale in scales], [scale.std for scale in scales]) if scales else None


def _warn_of_untrained(agreement: Agreement, counts: Collection[Counts]) -> None:
    totals = map(sum, zip(*(each.classes for each in counts if each.classes), strict=True))
    untrained = [name for name, total in zip(agreement.notes.get("classes", ()), totals, strict=False) if not total]
    if untrained:
        log.warning(f"no site has training samples of the classes {shown(untrained)}, so the model cannot learn them.")


def _counts(summary: Summary, agreement: Agreement) -> Counts:
    if summary.labels is None or agreement.classes is None:
        return Counts(samples=summary.samples, classes=None)
    claimed, names = dict(summary.labels), agreement.notes.get("classes") or range(agreement.classes)
    return Counts(samples=summary.samples, classes=[claimed.get(name, 0) for name in names])
