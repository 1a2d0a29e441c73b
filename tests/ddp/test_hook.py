"""`ddp_hook` on five gloo ranks, against the rule on their whole gradients."""

import copy
import math
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from quorumsgd import QuorumError, aggregate, ddp_hook
from quorumsgd.aggregators.api import chain_of
from quorumsgd.aggregators.base import Context, Rule
from quorumsgd.ddp import exchange
from quorumsgd.registry import RULES
from quorumsgd.streams import derive_seed

N, LIAR = 5, 3
UNSLICEABLE, TOO_FEW_RANKS = {"condense", "fltrust", "foolsgold", "flame", "fldetector", "lasa", "zeno"}, {"bulyan"}
SINGLES = {entry.name for entry in RULES.entries() if entry.built_in and issubclass(entry.factory, Rule)}
CHAINS = ["arc+caf", "nnm+trimmed_mean", "bucketing+average"]


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 31), nn.Tanh(), nn.Linear(31, 13), nn.Tanh(), nn.Linear(13, 1)).to(dtype)


def hooked(model, rule, f=1, **options):
    """With several buckets, chunks that cut across them, and one large parameter."""
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.0005, **options)
    with patch.multiple(exchange, CHUNK_NUMBERS=100, LARGE_NUMBERS=300):
        state, hook = ddp_hook(wrapped, rule, f)
    wrapped.register_comm_hook(state, hook)
    return wrapped, state


def backward(model, rank, step, factor=-10):
    inputs = torch.randn(16, 7, generator=torch.Generator().manual_seed(10 * step + rank))
    inputs = inputs.to(next(model.parameters()).dtype)
    ((model(inputs) - 1 - inputs[:, :1]).square().mean() * (factor if rank == LIAR else 1)).backward()


def take_gradient(model):
    gradient = parameters_to_vector(each.grad for each in model.parameters() if each.grad is not None)
    model.zero_grad()
    return gradient


def gradients(model, rank, steps, factor=-10):
    taken = []
    for step in steps:
        backward(model, rank, step, factor)
        taken.append(take_gradient(model))
    return torch.stack(taken)


def whole_rows(step, dtype=torch.float32):
    return torch.cat([gradients(network(dtype), rank, [step]) for rank in range(N)])


def reduced(rank, rule, dtype=torch.float32):
    return gradients(hooked(network(dtype), rule)[0], rank, (1, 2, 3))


@pytest.mark.parametrize("rule", sorted(SINGLES - UNSLICEABLE - TOO_FEW_RANKS) + CHAINS)
def test_every_rank_gets_the_rules_result_on_whole_gradients(on_all, rule):
    first, *others = on_all(reduced, rule)
    assert all(first.equal(each) for each in others)
    chain, state = chain_of(rule, 1, {}), {}
    for step, result in enumerate(first, 1):  # DDP makes new buckets after the first
        expected = chain(whole_rows(step), 1, Context(derive_seed(0, "rule", 0, step), state))
        state = expected.state
        torch.testing.assert_close(result, expected.vector, rtol=0, atol=2e-5 * expected.vector.abs().max())


def own_columns(rank):
    model, state = hooked(network(), "median")
    gradients(model, rank, [1])
    own = state._defence._exchange
    return *own.places(torch.arange(own.d)), own.matrix().clone()


def test_a_sample_of_the_columns_is_the_same_as_of_whole_gradients(on_all):
    for rank, (is_own, places, matrix) in enumerate(on_all(own_columns)):
        assert matrix[:, places[is_own]].equal(whole_rows(1)[:, is_own]) and is_own.any(), rank


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(on_all, dtype):
    assert on_all(reduced, "median", dtype)[0][0].equal(whole_rows(1, dtype).median(0).values)


def with_one_bad_number(rank, rule, value, ranks):
    model = network()
    if rank in ranks:
        model[2].bias.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(4), value))
    wrapped, state = hooked(model, rule)
    return gradients(wrapped, rank, [1])[0], state.weights


@pytest.mark.parametrize("rule", ["median", "scaled_caf", "multi_krum"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_one_number_that_is_not_finite_leaves_its_rank_out_of_every_slice(on_all, rule, value):
    expected = aggregate(whole_rows(1)[[0, 2, 3, 4]], rule, f=0)
    for result, weights in on_all(with_one_bad_number, rule, value, [1]):
        torch.testing.assert_close(result, expected)
        assert weights is None or weights[1] == 0


@pytest.mark.parametrize("rule", ["scaled_caf", "average"])
def test_more_than_f_of_them_give_nan_as_plain_ddp_does(on_all, rule):
    assert all(result.isnan().all() for result, _ in on_all(with_one_bad_number, rule, math.inf, [0, 1]))


def with_uneven_batches(rank):
    model, _ = hooked(network(), "median")
    with model.join():
        return gradients(model, rank, range(1, 1 + [3, 1, 1, 2, 2][rank]))


def test_ranks_that_have_run_out_of_batches_do_not_vote(on_all):
    _, second, third = on_all(with_uneven_batches)[0]
    torch.testing.assert_close(second, whole_rows(2)[[0, 3, 4]].median(0).values * 3 / 5)
    torch.testing.assert_close(third, whole_rows(3)[0] / 5)


def after_a_copy(rank, rule):
    model, state = hooked(network(), rule)
    gradients(model, rank, [1])
    copy.deepcopy(model)
    return gradients(model, rank, [2])[0], int(copy.deepcopy(state).state_dict()["steps"])


@pytest.mark.parametrize("rule", ["median", "auto"])
def test_a_hooked_model_can_be_copied(on_all, rule):
    result, steps = on_all(after_a_copy, rule)[0]
    assert result.equal(on_all(reduced, rule)[0][1]) and steps == 2


def suspects_of_a_group(rank):
    group = torch.distributed.new_group([1, 2, 4, LIAR])
    if rank:
        model, state = hooked(network(), "median", process_group=group)
        gradients(model, rank, range(30))
        return state.suspects


def test_suspects_have_their_ranks_in_the_whole_job(on_all):
    assert on_all(suspects_of_a_group)[1] == [LIAR]


def suspects(rank, rule, factor):
    model, state = hooked(network(), rule)
    gradients(model, rank, range(30), factor)
    return state.suspects


@pytest.mark.parametrize(("factor", "named"), [(1, []), (-1, [LIAR]), (1e6, [LIAR]), (math.nan, [LIAR])])
@pytest.mark.parametrize("rule", ["auto", "scaled_caf"])
def test_all_ranks_name_the_same_suspects(on_all, rule, factor, named):
    assert on_all(suspects, rule, factor) == (named,) * N


def resumed_and_not(rank, rule):
    (first, state), (second, loaded), (fresh, _) = (hooked(network(), rule) for _ in range(3))
    gradients(first, rank, range(4))
    loaded.load_state_dict(load(save(state.state_dict())))
    return [gradients(model, rank, (4, 5)) for model in (first, second, fresh)], state.suspicion, loaded.suspicion


@pytest.mark.parametrize("rule", ["centered_clipping", "reputation"])
def test_a_saved_state_goes_on_to_the_same_bits(on_all, rule):
    for (going_on, resumed, fresh), suspicion, loaded in on_all(resumed_and_not, rule):
        assert going_on.equal(resumed) and not going_on.equal(fresh) and suspicion == loaded


def accumulated_with_frozen_and_unused_parameters(rank):
    model = network()
    model[0].weight.requires_grad_(False)
    model.spare = nn.Parameter(torch.ones(3))
    alone, (wrapped, _) = copy.deepcopy(model), hooked(model, "median", find_unused_parameters=True)
    with wrapped.no_sync():
        backward(wrapped, rank, 1)
    backward(wrapped, rank, 2)
    for step in (1, 2):
        backward(alone, rank, step)
    return take_gradient(alone), take_gradient(wrapped)


def test_no_sync_and_frozen_and_unused_parameters(on_all):
    own, results = zip(*on_all(accumulated_with_frozen_and_unused_parameters), strict=True)
    assert results[0].equal(torch.stack(own).median(0).values)


def refusals(rank):
    model, sparse = DistributedDataParallel(network()), DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
    other_rules = ddp_hook(model, "krum", 1)[0].state_dict()
    skipping, another = (
        DistributedDataParallel(network(), skip_all_reduce_unused_params=each) for each in (True, False)
    )
    another.register_comm_hook(*ddp_hook(model, "median", 1))
    net = network()
    last, first = net[4].weight, net[0].weight
    delaying = DistributedDataParallel(
        net, delay_all_reduce_named_params=[("4.weight", last)], param_to_hook_all_reduce=first
    )
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        in_python = DistributedDataParallel(network())
    calls = [
        lambda: ddp_hook(network()),
        lambda: ddp_hook(model, "median", 3),
        lambda: ddp_hook(model, "fltrust", 1),
        lambda: ddp_hook(sparse, "median", 1),
        lambda: ddp_hook(model, "median", 2 if rank == 4 else 1),
        lambda: ddp_hook(model, "median", 1)[0].load_state_dict(other_rules),
        lambda: ddp_hook(skipping, "median", 1),
        lambda: backward(another, rank, 1),
        lambda: ddp_hook(delaying, "median", 1),
        lambda: ddp_hook(in_python, "median", 1),
    ]
    return [str(pytest.raises(QuorumError, call).value) for call in calls]


def test_what_cannot_work_is_refused_on_every_rank(on_all):
    reasons = ["Pass the DistributedDataParallel", "needs at least 7 ranks", "trusted gradient", "sparse=False"]
    reasons += ["rank 4 has called ddp_hook with other arguments", "the state is of rule krum"]
    reasons += ["skip_all_reduce_unused_params", "once for each model", "delay_all_reduce", "python_reducer"]
    for messages in on_all(refusals):
        assert all(reason in message for reason, message in zip(reasons, messages, strict=True)), messages


@pytest.mark.parametrize(
    ("backends", "own", "sending"),
    [
        ("cuda:nccl", "cuda:1", "cuda:1"),  # a plain init_process_group() beside a GPU
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("xpu:xccl", "xpu:0", "xpu:0"),
    ],
)
def test_gradients_leave_from_where_their_backend_can_send(backends, own, sending):
    assert exchange.sending_device(torch.device(own), backends) == torch.device(sending)


def with_a_state_of_the_first_release(rank):
    """As `auto` wrote it there, after 7 steps."""
    owner = f"rule scaled_caf on 5 ranks with {len(parameters_to_vector(network().parameters()))} parameters"
    stored = {"format": torch.tensor(1), "owner": torch.tensor(list(owner.encode()), dtype=torch.uint8)}
    stored |= {"steps": torch.tensor(7), "judged": torch.full((N,), 7), "signs": torch.zeros(N, 3, dtype=torch.float64)}
    model, state = hooked(network(), "auto")
    state.load_state_dict(stored)
    return gradients(model, rank, [8])[0], int(state.state_dict()["steps"])


def test_a_stored_state_of_auto_goes_on_under_the_rule_that_it_began_with(on_all):
    result, steps = on_all(with_a_state_of_the_first_release)[0]
    torch.testing.assert_close(result, aggregate(whole_rows(8), "scaled_caf", f=1))
    assert steps == 8
