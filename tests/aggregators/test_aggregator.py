import pytest
import torch
from safetensors.torch import load, save

from quorumsgd import Aggregator, QuorumError, aggregate, register_preaggregator
from tests.aggregators.checks import sample


def running_mean(rows, ranks, step, state):
    for rank, row in zip(ranks.tolist(), rows, strict=True):
        state[rank] = state.get(rank, 0) + row
    state["a key/with é."] = torch.tensor(step)
    return sum(state[rank] for rank in ranks.tolist()) / step, ranks + 1


@register_preaggregator("first_rows")
def first_rows(rows, count: int = 2):
    return rows[:count]


def test_state_follows_ranks_and_weights_are_reported():
    rule = Aggregator(running_mean)
    assert rule([[1.0], [2]], ranks=[3, 0]).item() == 3
    assert rule([[10.0], [20]], ranks=[5, 3]).item() == (10 + 1 + 20) / 2
    assert rule.weights.tolist() == [6, 4]
    with pytest.raises(QuorumError, match="1 rows after 2, .* Pass ranks"):
        rule([[1.0]])


@pytest.mark.parametrize("name", ["auto", "reputation", "centered_clipping", "foolsgold", "fldetector", running_mean])
def test_a_stored_state_goes_on_as_the_original_does(name):
    one, other = Aggregator(name, f=2), Aggregator(name, f=2)
    for seed in range(4):
        one(sample(9, 40, 2, seed))
    other.load_state_dict(load(save(one.state_dict())))
    assert torch.equal(one(sample(9, 40, 2, 9)), other(sample(9, 40, 2, 9)))
    with pytest.raises(QuorumError, match="the state is of rule .* and this Aggregator is of rule median"):
        Aggregator("median").load_state_dict(one.state_dict())


def test_a_call_that_fails_changes_nothing():
    def failing(rows, state):
        state["calls"] = state.get("calls", torch.zeros(1)).add_(1)
        assert rows[0, 0] > 0
        return state["calls"]

    rule = Aggregator(failing)
    rule([[1.0]])
    with pytest.raises(QuorumError, match="failed with AssertionError"):
        rule([[-1.0]])
    assert rule([[1.0]]).item() == 2


def test_a_parameter_with_a_default_or_a_value_stays_an_option():
    def scaled(rows, state, step=2.0):
        return rows[0] * state * step

    assert aggregate([[1.0]], scaled, state=5).item() == 10


def test_a_pre_aggregator_of_ones_own_chains_with_any_stage():
    rows = torch.tensor([[1.0], [3], [8], [100]])
    assert aggregate(rows, "first_rows+average").item() == 2
    assert aggregate(rows, "first_rows+median", count=3).item() == 3
    vector, weights, _ = aggregate(rows, [lambda rows: -rows, "cge"], f=1, report=True)
    assert vector.item() == -4 and weights.tolist() == pytest.approx([1 / 3] * 3 + [0])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda rows, state: state.update(n=1) or rows[0], r"state\['n'\] a int, and only tensors"),
        (lambda rows, state, ranks: state.update({ranks[0]: rows}) or rows[0], r"as from int\(rank\)"),
        (lambda rows: (rows[0], [1, 2]), r"weights of shape \(2,\)"),
        (lambda rows: (rows[0], [1, -1, 0]), "a weight that is negative"),
        (lambda rows, layers: rows[0], "needs layers"),
        (lambda rows: rows.median(dim=0), "Add .values"),
        (lambda gradients: gradients[0], "rename it if it is one of rows, f"),
        (torch.nn.Identity, "is a class"),
        ("first_rows", "is a pre-aggregator"),
        ("first_rows+median", "returned 2 rows for 3, and median needs 3 with f=1"),
        ("first_rows+foolsgold", "remembers each worker"),
        (["bucketing", running_mean], "bucketing shuffles them"),
    ],
)
def test_a_slip_is_named(rule, message):
    with pytest.raises(QuorumError, match=message):
        Aggregator(rule, f=1)(torch.ones(3, 2))


@pytest.mark.parametrize("ranks", [[0, 0], [0], [0, -1], "ab", [0, 10**9]])
def test_ranks_must_name_each_row_once(ranks):
    with pytest.raises(QuorumError, match="rank"):
        Aggregator("median")(torch.ones(2, 2), ranks)
