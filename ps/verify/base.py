"""What a verifier is."""

from collections.abc import Callable, Sequence, Set

from quorumsgd.link.base import Tasks
from quorumsgd.ps.roster import Banned
from quorumsgd.ps.verify.claim import Claim

ClaimOf = Callable[[int], Claim]  # of a worker whose result is valid


class Verifier:
    """This one trusts every result."""

    def begin(self, tasks: Tasks) -> None:
        """These tasks are about to go out. They are as the workers will decode them."""

    def verdicts(self, step: int, answered: Set[int], claim_of: ClaimOf) -> Sequence[Banned]:
        """Name the liars among the workers that have given a valid result."""
        return ()
