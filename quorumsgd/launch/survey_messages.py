"""What a server says to a site with private data: first its question, and then the agreement."""

from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from quorumsgd.config.cluster import Peer
from quorumsgd.config.load import config_data
from quorumsgd.data.class_prior import ClassPrior
from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.errors import InputError
from quorumsgd.plan.identity import portable, text_of
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.survey import Survey, flaw_in
from quorumsgd.transport.base import MASTER
from quorumsgd.transport.credentials import Credentials

REFUSED = "refused"  # the key of why there is no agreement


class Said(BaseModel):
    @classmethod
    def read(cls, description: dict[str, Any], me: Peer) -> Self:
        if not description:
            raise InputError(f"the server's data is not private, and {me}'s is. Give both one config.")
        try:
            return cls.model_validate(description)
        except ValidationError as error:
            raise InputError(f"what the server has told {me} {flaw_in(error)}. Install the same release.") from None


class Question(Said):
    survey: dict[str, str]  # the keys on which a summary depends
    has_central_test: bool

    @classmethod
    def of(cls, survey: Survey) -> Self:
        return cls(survey=_data_keys(survey), has_central_test=survey.sites.has_central_test)

    def check_same_data(self, survey: Survey, me: Peer) -> None:
        difference = Credentials(MASTER, self.survey).difference(me, _data_keys(survey))
        if difference:
            raise InputError(f"{me} was refused: {difference}.\nStart it with the server's config.")


class Told(Said):
    """It holds no site's counts."""

    agreement: Agreement
    test_digest: str
    steps: int = Field(ge=1)  # since only the server can count an epoch
    class_prior: dict[str, Any] | None

    @classmethod
    def description_of(cls, plan: Plan) -> dict[str, Any] | None:
        data = plan.data
        if data.agreement is None:
            return None
        return {
            "agreement": data.agreement.for_sites(),
            "test_digest": data.description()["digest"],
            "steps": plan.config.steps,
            "class_prior": data.class_prior and data.class_prior.description(),
        }

    @property
    def prior(self) -> ClassPrior | None:
        if self.class_prior is None:
            return None
        try:
            return ClassPrior.from_description(self.class_prior, self.agreement.classes or 0)
        except ValueError as error:
            raise InputError(f"the server's class prior is unfit: {error}. Install the same release.") from None


def _data_keys(survey: Survey) -> dict[str, str]:
    config = config_data(survey.config)
    return {key: text_of(portable(config[key])) for key in ("data", "loss")}
