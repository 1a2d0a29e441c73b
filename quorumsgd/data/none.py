from collections.abc import Iterable

from quorumsgd.data.samples import Batch, Data, Indices, Samples
from quorumsgd.errors import InputError
from quorumsgd.registry import DATASETS


class NoSamples(Samples):
    def __len__(self) -> int:
        return 0

    def batch(self, indices: Indices, seed: int = 0) -> Batch:
        raise InputError("this needs samples, and the job has no data: each site's own loop has them.")

    @property
    def labels(self) -> None:
        return None

    def content(self) -> Iterable[bytes]:
        return ()


@DATASETS.register("none")
def none() -> Data:
    """No data, for the method `own_loop`, whose sites read their own."""
    return Data(None, NoSamples(), None, has_test=False)
