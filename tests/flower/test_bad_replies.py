import io
import pickle
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ConfigRecord, Error, MetricRecord, RecordDict

from quorumsgd.integrations.flower import RobustStrategy
from quorumsgd.integrations.flower.arrays import Unreadable, view_of
from tests.flower.nodes import Nodes, content_of, record_of, reply_to, train_round


def model(value, dtype=np.float32):
    return {"w": np.full(2, value, dtype)}


def raw(data, stype="numpy.ndarray"):
    return Array("float32", (2,), stype, data)


def header(descr, shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a reply was unpickled",)


GOOD = Array(model(1)["w"]).data
BAD = {
    r"failed with out of\nmemory": Error(0, "out of\nmemory"),
    "0 ArrayRecords": RecordDict(),
    "2 ArrayRecords": RecordDict({"a": record_of(model(1)), "b": record_of(model(1))}),
    "'w' is missing": {},
    "'v' is not in the model": model(1) | {"v": np.ones(1)},
    "has shape (1, 2), not (2,)": {"w": np.ones((1, 2), np.float32)},
    "has dtype float64, not float32": model(1, np.float64),
    "has NaN": model(np.nan),
    "Inf": model(-np.inf),
    "is not in numpy's format": {"w": raw(pickle.dumps(Trap()))},
    "has no header of a plain array": {"w": raw(header("|O", (2,)) + pickle.dumps(Trap()))},
    "has 7 bytes of values, not 8": {"w": raw(GOOD[:-1])},
    "has shape (1000000000,)": {"w": raw(header("<f4", (10**9,)))},
    "is serialized as 'pickle'": {"w": raw(GOOD, "pickle")},
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_reply_costs_only_its_sender_and_is_named(cause, caplog):
    result, _ = train_round(RobustStrategy("median", f=1), model(0), [model(1), BAD[cause], model(2), model(6)])
    assert result["w"].tolist() == [2, 2]
    (line,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert line.startswith("Round 1: node 1 is left out") and cause in line


def test_a_claim_of_a_huge_array_allocates_nothing():
    tracemalloc.start()
    try:
        with pytest.raises(Unreadable, match="has 0 bytes of values"):
            view_of(raw(header("<f4", (10**9,))))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_damaged_bytes_are_refused_or_read_as_numpy_reads_them():
    random, like = np.random.default_rng(0), model(1)["w"]
    for _ in range(2000):
        data = bytearray(GOOD)
        data[random.integers(len(data))] = random.integers(256)
        array = raw(bytes(data[: random.choice([len(data), random.integers(len(data))])]))
        try:
            values = view_of(array, like)
        except Unreadable:
            continue
        assert values.shape == (2,) and values.tobytes() == array.data[-8:]


def test_transposed_and_big_endian_arrays_are_read_by_their_values():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    answers = [{"w": np.asfortranarray(values)}, {"w": values.astype(">f4")}]
    result, _ = train_round(RobustStrategy(), {"w": np.zeros_like(values)}, answers)
    assert result["w"].tolist() == values.tolist()


def test_a_double_too_large_to_square_does_not_lower_f(caplog):
    answers = [model(value, np.float64) for value in (1e200, 1, 2, 6)]
    result, _ = train_round(RobustStrategy("trimmed_mean", f=1), model(0, np.float64), answers)
    assert result["w"].tolist() == [2, 2] and "node 0 is left out" in caplog.text


@pytest.mark.parametrize("absent", [None, Error(0, "lost"), model(np.nan)], ids=["silent", "failed", "overflowed"])
def test_too_few_replies_skip_the_round_since_the_absent_may_be_honest(absent, caplog):
    strategy = RobustStrategy("centered_clipping", f=1)
    assert train_round(strategy, model(0), [model(1), model(1000), absent]) == (None, None)
    assert "skipped, since rule centered_clipping with f=1 needs 3 usable replies and got 2" in caplog.text
    assert strategy.state_dict()["steps"] == 0


def test_a_malformed_reply_spends_one_of_f_only_if_the_round_needs_that(caplog):
    answers = [{}, model(1), model(2), model(4), model(1000)]
    result, _ = train_round(RobustStrategy("trimmed_mean", f=2), model(0), answers)
    assert result["w"].tolist() == [3, 3] and "f is 1, not 2" in caplog.text
    result, _ = train_round(RobustStrategy("trimmed_mean", f=2), model(0), [*answers, model(500)])
    assert result["w"].tolist() == [4, 4]


def test_a_round_with_no_usable_reply_is_skipped_even_under_the_mean():
    assert train_round(RobustStrategy(), model(0), [{}, {}]) == (None, None)
    assert train_round(RobustStrategy(), model(0), [None, None]) == (None, None)


def test_a_step_that_would_overflow_is_skipped(caplog):
    answers = [model(60_000, np.float16)] * 2
    assert train_round(RobustStrategy(step_size=2), model(0, np.float16), answers) == (None, None)
    assert "'w' would overflow" in caplog.text


def messages_to(strategy, count):
    messages = strategy.configure_train(1, record_of(model(0)), ConfigRecord(), Nodes(range(count)))
    return sorted(messages, key=lambda message: message.metadata.dst_node_id)


def test_a_node_counts_once_and_only_if_it_was_asked():
    strategy = RobustStrategy()
    *_, earlier = messages_to(strategy, 3)
    first, second = messages_to(strategy, 2)
    answers = [(first, 1), (second, 3), (second, 100), (earlier, 100)]
    arrays, _ = strategy.aggregate_train(1, (reply_to(message, model(value)) for message, value in answers))
    assert arrays["w"].numpy().tolist() == [2, 2]


@pytest.mark.parametrize(
    ("lie", "loss"),
    [
        ({"loss": 1e308, "num-examples": -3}, 3),  # the mean of 2 and 4
        ({"loss": float("nan"), "num-examples": [1.0]}, 2),
        ({"loss": 10**400}, 2),
        ({"loss": [1.0, 2.0], "recall": [0.0]}, 2),
        ({"invented": 1}, 2),
    ],
)
def test_a_liar_can_neither_wreck_nor_invent_a_metric(lie, loss):
    claims = [lie, *({"loss": value, "recall": [value, -value]} for value in (1, 2, 4))]
    answers, strategy = [content_of(model(1), claim) for claim in claims], RobustStrategy(f=1)
    assert dict(train_round(strategy, model(0), answers)[1]) == {"loss": loss, "recall": [2, -2]}
    replies = map(reply_to, messages_to(strategy, 5), [*answers, Error(0, "lost")])
    assert dict(strategy.aggregate_evaluate(1, replies)) == {"loss": loss, "recall": [2, -2]}


def test_a_liar_that_trips_the_users_metrics_function_costs_only_the_metrics(caplog):
    def worst(contents, _):
        return MetricRecord({"loss": max(content["metrics"]["loss"] for content in contents)})

    answers = [content_of(model(1), {"loss": 1}), model(3)]
    result, metrics = train_round(RobustStrategy(train_metrics_aggr_fn=worst), model(0), answers)
    assert (result["w"].tolist(), metrics) == ([2, 2], None) and "KeyError: 'loss'" in caplog.text
