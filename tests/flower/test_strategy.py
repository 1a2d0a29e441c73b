import importlib
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

pytest.importorskip("flwr")

from flwr.app import MetricRecord
from flwr.serverapp import strategy as flowers

from quorumsgd import Aggregator
from quorumsgd.errors import InputError
from quorumsgd.integrations.flower import RobustStrategy
from quorumsgd.registry import RULES
from tests.flower.nodes import content_of, train_round

SHAPES = {"first": (4, 3), "bias": (4,), "last": (2, 4)}
REFUSED = {"fltrust": "gradient", "zeno": "loss", "monna": "pivot", "condense": "pivot", "sign_majority": "step_size"}


def random_model(random, dtype=np.float32):
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}


def flat(model):
    return np.concatenate([model[name].ravel() for name in SHAPES])


def weight(*values):
    return {"w": np.array(values, np.float32)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, flowers.FedAvg()),
        ({"rule": "median", "f": 2}, flowers.FedMedian()),
        ({"rule": "trimmed_mean", "f": 2}, flowers.FedTrimmedAvg(beta=0.25)),
        ({"rule": "krum", "f": 2}, flowers.Krum(num_malicious_nodes=2)),
        ({"rule": "multi_krum", "f": 2, "m": 4}, flowers.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=4)),
    ],
)
def test_it_agrees_with_flowers_own_strategies(ours, theirs):
    for random in map(np.random.default_rng, range(3)):
        sent, *replies = (random_model(random) for _ in range(10))
        found, _ = train_round(RobustStrategy(**ours), sent, replies)
        wanted, _ = train_round(theirs, sent, replies)
        np.testing.assert_allclose(flat(found), flat(wanted), atol=1e-6)


def test_a_rule_sees_updates_with_the_sign_of_a_gradient():
    strategy = RobustStrategy("sign_majority", f=1, step_size=0.25)
    # All raw weights are positive. Two nodes of three lower the first and raise the second.
    result, _ = train_round(strategy, weight(10, 10), [weight(9, 12), weight(8, 11), weight(50, 1)])
    assert result["w"].tolist() == [9.75, 10.25]


def test_auto_is_guarded_on_the_models_blocks():
    sent, *replies = (random_model(np.random.default_rng(seed)) for seed in range(8))
    rows = [flat(sent) - flat(reply) for reply in replies]
    result, _ = train_round(RobustStrategy(f=2), sent, replies)
    assert flat(result).tolist() == (flat(sent) - Aggregator("guarded", f=2)(rows, layers=SHAPES).numpy()).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_whatever_f_nodes_send_the_default_stays_within_the_range_of_the_others(seed):
    random = np.random.default_rng(seed)
    f, dtype = int(random.integers(1, 4)), [np.float32, np.float64][seed % 2]
    sent, *honest = (random_model(random, dtype) for _ in range(2 * f + 2 + random.integers(3)))
    scales = random.choice([0, 1, -10, 1e37, np.nan], f).tolist()
    lies = [{name: each * scale for name, each in random_model(random, dtype).items()} for scale in scales]
    result, _ = train_round(RobustStrategy(f=f), sent, lies + honest)
    values = np.stack([flat(model) for model in honest])
    assert (flat(result) >= values.min(axis=0) - 1e-5).all() and (flat(result) <= values.max(axis=0) + 1e-5).all()


def test_dtypes_are_kept_and_counters_and_statistics_bypass_the_rule():
    def model(w, variance, count):
        arrays = {"w": np.array([w], np.float16), "bn.running_var": np.array([variance], np.float32)}
        return arrays | {"bn.num_batches_tracked": np.array(count), "mask": np.array([count > 0])}

    replies = [model(0, -50, 2**62), model(1, 1, 5), model(3, 2, 6), model(7, 3, 7), model(100, 9, -1)]
    strategy = RobustStrategy("multi_krum", f=1)
    result, _ = train_round(strategy, model(2, 1, 0), replies)
    # By w alone the scores are 1+9, 1+4, 4+9, 16+36 and 93²+97². The variance is the mean of 1, 2 and 3.
    assert strategy.weights == {0: 0.5, 1: 0.5, 2: 0, 3: 0, 4: 0}
    assert [(name, each.dtype, each.tolist()) for name, each in result.items()] == [
        (name, each.dtype, each.tolist()) for name, each in model(0.5, 2, 6).items()
    ]


def test_claimed_counts_change_neither_the_model_nor_the_metrics():
    def by_count(contents, key):
        return MetricRecord({"total": sum(content["metrics"][key] for content in contents)})

    answers = [content_of(weight(w), {"num-examples": count, "loss": w}) for w, count in [(1, 1), (3, 10**9)]]
    result, metrics = train_round(RobustStrategy(), weight(0), answers)
    assert (result["w"].tolist(), dict(metrics)) == ([2], {"loss": 2})
    _, metrics = train_round(RobustStrategy(train_metrics_aggr_fn=by_count), weight(0), answers)
    assert dict(metrics) == {"total": 2}


@pytest.mark.parametrize("rule", ["foolsgold", "reputation", "centered_clipping"])
def test_state_follows_each_node_through_absences_and_a_resume(rule):
    random, reference = np.random.default_rng(0), Aggregator(rule, f=1)
    ids = [7, 2**40, 2**63, 2**64 - 2, 2**64 - 1]
    state = RobustStrategy(rule, f=1).state_dict()
    for present in ([0, 1, 2, 3], [1, 2, 3, 4], [0, 2, 4], [0, 1, 2, 3, 4]):
        sent, replies = random_model(random), {ids[rank]: random_model(random) for rank in present}
        strategy = RobustStrategy(rule, f=1)
        strategy.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
        result, _ = train_round(strategy, sent, replies)
        state = strategy.state_dict()
        update = reference([flat(sent) - flat(reply) for reply in replies.values()], present, layers=SHAPES)
        np.testing.assert_allclose(flat(result), flat(sent) - update.numpy(), atol=1e-6)
    with pytest.raises(InputError, match=f"the state is of rule {rule}"):
        RobustStrategy("median").load_state_dict(state)
    with pytest.raises(InputError, match="in the model that the rule remembers"):
        train_round(strategy, weight(0), [weight(0)] * 3)


@pytest.mark.parametrize("rule", ["foolsgold", "fldetector", "centered_clipping"])
def test_a_skipped_round_leaves_the_state_alone_though_its_rows_take_the_same_memory(rule):
    strategy = RobustStrategy(rule, f=1)
    train_round(strategy, weight(0), [weight(1), weight(2), weight(4)])
    before = safetensors.torch.load(safetensors.torch.save(strategy.state_dict()))
    assert train_round(strategy, weight(0), [weight(9), weight(9), None]) == (None, None)
    torch.testing.assert_close(strategy.state_dict(), before)


def built_in_rules():
    entries = [entry for entry in RULES.entries() if entry.factory.__module__.startswith("quorumsgd.")]
    return [entry.name for entry in entries if entry.factory.kind == "rule" and entry.name not in REFUSED]


@pytest.mark.parametrize("rule", built_in_rules())
def test_each_other_rule_outlasts_a_node_that_sends_the_largest_floats(rule):
    random, strategy = np.random.default_rng(0), RobustStrategy(rule, f=1)
    lie = {name: np.full(shape, torch.finfo(torch.float32).max, np.float32) for name, shape in SHAPES.items()}
    for _ in range(3):
        sent, *honest = (random_model(random) for _ in range(7))
        result, _ = train_round(strategy, sent, [lie, *honest])
        assert np.isfinite(flat(result)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"rule": rule}, f"rule {rule} .*{cause}") for rule, cause in REFUSED.items()),
        ({"rule": "fldetector", "fraction_train": 0.5}, "needs every node in every round"),
        ({"rule": "multi_krum", "fraction_trian": 0.5}, "no option 'fraction_trian'"),
        ({"f": -1}, "f cannot be -1"),
        ({"step_size": float("nan")}, "step_size cannot be nan"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        RobustStrategy(**arguments)


def test_it_samples_as_many_nodes_as_the_rule_and_its_options_need():
    strategy = RobustStrategy("multi_krum", f=2, fraction_train=0.1)
    assert (strategy.min_train_nodes, strategy.min_evaluate_nodes) == (7, 5)  # 2f + 3 and 2f + 1
    assert RobustStrategy("multi_krum", f=2, m=8).min_train_nodes == 10  # m + f
    assert train_round(RobustStrategy(fraction_train=0.0), weight(0), [weight(1)] * 2) == (None, None)


def test_global_arrays_that_are_not_finite_are_the_users_error():
    with pytest.raises(InputError, match="global array 'w' has NaN or Inf"):
        train_round(RobustStrategy(), weight(np.inf), [weight(0)] * 2)


def test_without_flower_the_import_names_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("quorumsgd.integrations.flower")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "flwr.app", None)
    with pytest.raises(InputError, match=r"pip install 'quorumsgd\[flower\]'"):
        importlib.import_module("quorumsgd.integrations.flower")
