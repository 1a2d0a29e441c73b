from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate, Context, Rule, equal_weights
from quorumsgd.aggregators.fldetector_maths import hessian_times, upper_cluster
from quorumsgd.aggregators.kernels.plain import Floats, Indices
from quorumsgd.aggregators.rows import Rows
from quorumsgd.hardware.devices import move
from quorumsgd.registry import RULES
from quorumsgd.registry.options import Count

State = dict[str, Tensor]
ON_HOST = ("ranks", "shares", "flagged", "rounds")


@RULES.register("fldetector")
@dataclass(frozen=True, kw_only=True)
class FLDetector(Rule):
    """The median of the updates, leaving out the workers that it has flagged for changing their updates unpredictably.

    The rule predicts each worker's update as that worker's last update, plus the Hessian times the model's last move.
    It estimates the Hessian by L-BFGS, from the last `window` moves of the model and changes of the result. A worker's
    score is its distance from the prediction, as a fraction of all workers' distances, averaged over `window` rounds.

    From round `start` on, the rule tests the scores with the gap statistic. Once that finds two clusters, the workers
    in the higher cluster are flagged for good, however many they are, and detection ends. Since it tests in every
    round, the rule often flags honest workers sooner or later. A run logs each flag as an event.

    The rule ignores f. It needs every worker in every round, and stores an update for each. If it is not given the
    model, as in `Aggregator`, it takes the model's move to be the last result, negated.

    After a detection, this rule goes on training, while the authors' code stops and the paper trains again from the
    start. The authors' scripts begin to score after 20 or 50 rounds, and to test about 10 rounds later. Their k-means
    starts at random, while the clustering here is exact.

    Cost: the median, and until it has flagged, a few passes over the updates and over 2 `window` vectors.
    Source: Zhang et al. 2022, [FLDetector: Defending Federated Learning Against Model Poisoning Attacks via Detecting
    Malicious Clients](https://arxiv.org/abs/2207.09209).
    """

    window: Annotated[int, Field(ge=1, le=30)] = 10
    start: Count = 50

    keeps_state = True
    follows_workers = True
    needs_every_round = True
    unsliceable = "it keeps every worker's whole update"

    def __call__(self, rows: Rows, f: int, context: Context) -> Aggregate:
        ranks, past = context.ranks, context.state
        assert ranks is not None
        if "flagged" in past:
            return _median_without(rows, ranks, past["flagged"])
        past = {name: each if name in ON_HOST else move(each, rows.device) for name, each in past.items()}
        state = {"rows": rows.columns(slice(None)).mul_(0.5), "ranks": torch.tensor(ranks), "result": rows.median()}
        state["rounds"] = past.get("rounds", torch.tensor(0)) + 1
        if context.parameters is not None:
            state["point"] = move(context.parameters(), rows.device).to(rows.dtype)
        if past:
            state |= self._followed(past, state)
        scores = state["shares"].numpy()[:, ranks].mean(axis=0) if "shares" in state else np.zeros(len(rows))
        if state["rounds"] >= self.start and len(upper := upper_cluster(scores, np.random.default_rng(context.seed))):
            return replace(_median_without(rows, ranks, torch.from_numpy(ranks[upper])), flagged=ranks[upper].tolist())
        return Aggregate(state["result"].clone(), np.full(len(rows), 1 / len(rows)), scores, state)

    def _followed(self, past: State, now: State) -> State:
        """Return the moves, the changes and the workers' shares of the last rounds, this one included."""
        step = now["point"] - past["point"] if "point" in now and "point" in past else -past["result"]
        latest = {"moves": step, "changes": now["result"] - past["result"]}
        if "moves" in past:
            expected_change = hessian_times(step, past["moves"], past["changes"])
            latest["shares"] = _shares(_surprises(past, now, expected_change), now["ranks"].numpy(), past)
        return {name: _appended(past.get(name), each)[-self.window :] for name, each in latest.items()}


def _surprises(past: State, now: State, expected_change: Tensor) -> Floats:
    """A worker without a last row gets the median. The rows are kept halved, so that no difference overflows."""
    places = {rank: place for place, rank in enumerate(past["ranks"].tolist())}
    earlier = np.array([places.get(rank, -1) for rank in now["ranks"].tolist()])
    changes = past["rows"][move(torch.from_numpy(earlier), now["rows"].device)].neg_().add_(now["rows"])
    distances = np.sqrt(np.nan_to_num(Rows.of(changes).raw_distances_to(expected_change / 2)))
    return np.where(earlier >= 0, distances, np.median(distances[earlier >= 0]) if earlier.max() >= 0 else 0)


def _shares(surprises: Floats, ranks: Indices, past: Mapping[str, Tensor]) -> Tensor:
    """By rank, as multiples of an even share, which is what an absent worker gets."""
    shares = np.ones(max(ranks.max() + 1, past["shares"].shape[1] if "shares" in past else 0))
    shares[ranks] = surprises / surprises.mean() if surprises.any() else 1
    return torch.from_numpy(shares)


def _appended(record: Tensor | None, latest: Tensor) -> Tensor:
    if record is None:
        return latest[None]
    if (joined := len(latest) - record.shape[1]) > 0:
        record = torch.nn.functional.pad(record, (0, joined), value=1)
    return torch.cat([record, latest[None]])


def _median_without(rows: Rows, ranks: Indices, flagged: Tensor) -> Aggregate:
    is_flagged = np.isin(ranks, flagged.numpy())
    kept = np.arange(len(rows)) if is_flagged.all() else np.flatnonzero(~is_flagged)
    return Aggregate(
        rows.subset(kept).median(), equal_weights(len(rows), kept), is_flagged.astype(np.float64), {"flagged": flagged}
    )
