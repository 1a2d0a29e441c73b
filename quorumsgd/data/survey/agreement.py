"""What the sites have agreed on. It holds for the whole run, and for every later use of its model."""

from typing import Any

from blake3 import blake3
from pydantic import BaseModel, ConfigDict

from quorumsgd.errors import InputError
from quorumsgd.system.files import strict_json

AGREEMENT = "the agreement on the data"  # as errors name it
MOST_AGREEMENT_BYTES = 1 << 20


class Disagreement(InputError):
    """The sites' data does not fit together. Every site may be told this message."""


class Counts(BaseModel):
    """What one site has claimed."""

    samples: int | None
    classes: list[int] | None


class Agreement(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: str = ""  # of the data and the task
    classes: int | None
    notes: dict[str, Any]
    target_moments: dict[str, list[float]] | None = None
    # From these a server without samples makes some up, to try the model.
    form: str = ""
    shape: list[int] = []
    is_binary: bool = False
    has_own_tests: bool = False
    sites: list[int] | None = None  # whose summaries it comes from; None where nobody was to be asked
    counts: dict[int, Counts] = {}  # by rank; they stay on the server

    def for_sites(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"counts"})

    def digest(self) -> str:
        return blake3(strict_json(self.for_sites()).encode()).hexdigest()[:12]
