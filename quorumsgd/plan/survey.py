"""The survey of private data, which comes before the model is built. How it is held depends on where the sites are."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from quorumsgd.config.schema import Resolved
from quorumsgd.data.samples import Data
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.data.survey.sites import Sites, Summaries
from quorumsgd.data.survey.summary import Summary
from quorumsgd.errors import InputError, shown
from quorumsgd.record.migrations import goes_by_its_test_set
from quorumsgd.transport.credentials import MOST_SUMMARY_BYTES


@dataclass(frozen=True)
class Survey:
    sites: Sites
    config: Resolved  # with its plug-ins spelled out
    ranks_per_shard: int
    hides_workers: bool  # whether the method promises differential privacy

    @property
    def shards(self) -> int:
        return self.config.workers // self.ranks_per_shard

    def shard_of(self, rank: int) -> int:
        return rank // self.ranks_per_shard

    def without_asking(self, stored: Agreement | None, is_on_one_host: bool) -> Agreement | None:
        """Return the agreement where the sites need not be asked, or must not be."""
        if stored is not None:
            return self._checked(stored)
        is_older = goes_by_its_test_set(self.config)
        if (is_older or self.hides_workers or self.config.servers > 1) and self.sites.has_central_test:
            agreement = self.sites.agree_by_test_set()
            return agreement.model_copy(update={"kind": self._kind, "sites": None if is_older else []})
        if self.hides_workers:
            raise InputError(
                f"method {self.config.method.name} hides each worker's data, and a survey of the sites would not.\n"
                "Give the server a test set of public samples, from which it takes the classes and the scaling."
            )
        if self.config.servers > 1 and not is_on_one_host:
            raise InputError(
                f"servers is {self.config.servers} and there is no central test set. A lying site could tell each "
                "server of other classes and columns.\nSet servers to 1, or give every server the same test set."
            )
        return None

    def summary(self, rank: int, has_central_test: bool) -> Summary:
        """Return it as a server reads it."""
        try:
            text = self.sites.summary(rank, has_central_test).model_dump_json()
            if len(json.dumps(json.loads(text))) > MOST_SUMMARY_BYTES:
                raise InputError(
                    f"data: worker {rank} has too many columns, categories and classes to list. Use fewer."
                )
            return Summary.model_validate_json(text)
        except ValidationError as error:
            raise InputError(f"data: the summary of worker {rank} {flaw_in(error)}. Mend its data.") from None

    def agree(self, summaries: Summaries) -> Agreement:
        return self.sites.agree(summaries, self.config.f).model_copy(update={"kind": self._kind})

    def at_site(self, agreement: Agreement, shard: int, test_digest: str) -> Data:
        if agreement.kind != self._kind:
            raise InputError(
                f"the server's data is {agreement.kind}, and this site's {self._kind}. Give both one config."
            )
        return self.sites.at_site(agreement, shard, test_digest)

    @property
    def _kind(self) -> str:
        return self.config.data.name + " for a regression" * self.sites.regression

    def _checked(self, stored: Agreement) -> Agreement:
        if stored.kind != self._kind:
            raise InputError(
                f"the run's data was {stored.kind} and is now {self._kind}. "
                "Undo the change, or start a new run with another --out."
            )
        return stored


Conduct = Callable[[Survey], Data]  # a way to hold the survey


class Pending(Exception):
    """Planning stops here, since the sites or the server are on other hosts."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey


def on_this_host(survey: Survey, stored: Agreement | None = None) -> Data:
    agreement = survey.without_asking(stored, is_on_one_host=True)
    if agreement is None:
        has_central_test = survey.sites.has_central_test
        agreement = survey.agree({rank: survey.summary(rank, has_central_test) for rank in range(survey.shards)})
    return survey.sites.on_server(agreement)


def on_server(survey: Survey, stored: Agreement | None = None) -> Data:
    agreement = survey.without_asking(stored, is_on_one_host=False)
    if agreement is None:
        survey.sites.check(None)
        raise Pending(survey)
    return survey.sites.on_server(agreement)


def postponed(survey: Survey) -> Data:
    raise Pending(survey)


def as_far_as_here(survey: Survey) -> Data:
    """For a check of a cluster's config, on a host that may have any of its data."""
    survey.sites.check(None)
    agreement = survey.without_asking(None, is_on_one_host=False)
    if agreement is not None:
        return survey.sites.on_server(agreement)
    here = [rank for rank in range(survey.shards) if survey.sites.is_here(rank)]
    if len(here) == survey.shards:
        return on_this_host(survey)
    for rank in here:
        survey.summary(rank, survey.sites.has_central_test)
    raise Pending(survey)


def flaw_in(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"is unfit at {shown('.'.join(map(str, problem['loc'][:3])))}: {problem['msg'].lower()}"
