import json
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quorumsgd.messages import DTYPES, Message
from quorumsgd.transport.frames import Frame, Refused, check_frame, decode, encode
from quorumsgd.transport.tensorpipe.session import REPLY, Session
from tests.transport.replies import failure_of

KEY, ANY_NUMBER = b"k" * 32, range(100)
names = st.from_regex(r"[a-z.]{1,8}", fullmatch=True)
scalars = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(allow_nan=False) | st.text(max_size=20)
tensors = st.builds(
    lambda shape, dtype: torch.arange(math.prod(shape)).reshape(shape).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
messages = st.builds(
    Message,
    names,
    st.integers(0, 2**40),
    st.dictionaries(names, tensors, max_size=3),
    st.dictionaries(names, scalars, max_size=4),
)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=3)
)
GOOD = Message("grad", 5, {"row": torch.ones(3)}, {"loss": 1.0, "seconds": 0.1})


@given(messages, st.sampled_from([KEY, None]))
def test_a_message_arrives_as_it_was_sent(message, key):
    number, arrived = Session(key, b"x").open(Session(key, b"x").seal(encode(message), REPLY, 7), REPLY, ANY_NUMBER)
    assert (number, arrived.op, arrived.step, arrived.values) == (7, message.op, message.step, message.values)
    torch.testing.assert_close(arrived.tensors, message.tensors)


@settings(max_examples=200)
@given(st.binary(max_size=40) | st.tuples(*[json_values] * 4).map(lambda header: json.dumps(header).encode()))
def test_any_header_is_refused_or_means_what_it_says(data):
    try:
        message = decode(Frame(data, []))
    except Refused:
        return
    assert json.loads(encode(message).data) == json.loads(data)


@pytest.mark.parametrize(
    "frame",
    [
        Frame(pickle.dumps(print), []),
        Frame(b"[" * 100_000, []),
        Frame(b'["grad", 1, [], {"a": "' + b"x" * 2**20 + b'"}]', []),
        Frame(b'["grad", 1, [], {"loss": ' + b"9" * 400 + b"}]", []),
        Frame(b'["grad", true, [], {}]', []),
        Frame(b'["grad", 1, ["a", "a"], {}]', [torch.ones(1), torch.ones(1)]),
        Frame(b'["grad", 1, ["../a"], {}]', [torch.ones(1)]),
        Frame(b'["grad", 1, ["a", "b"], {}]', [torch.ones(9)] * 2),
        *[
            Frame(b'["grad", 1, ["row"], {}]', [tensor])
            for tensor in (
                torch.ones(1).expand(2**40),
                torch.ones(3).to_sparse(),
                torch.ones(3, dtype=torch.complex64),
                torch.ones(3, requires_grad=True),
                torch.ones(3, device="meta"),
            )
        ],
    ],
    ids=lambda frame: None,
)
def test_hostile_frames_are_refused(frame):
    with pytest.raises(Refused):
        check_frame(frame)
        decode(frame)


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"op": "other"}, "answers 'other'"),
        ({"step": 4}, "wrong step"),
        ({"tensors": {}}, "holds the tensors"),
        ({"tensors": {"row": torch.ones(3), "more": torch.ones(1)}}, "holds the tensors"),
        ({"tensors": {"row": torch.ones(3, 1)}}, "wrong shape"),
        ({"tensors": {"row": torch.ones(3).double()}}, "wrong dtype"),
        ({"tensors": {"row": torch.ones(3).to_sparse()}}, "wrong layout"),
        ({"tensors": {"row": torch.tensor([1, math.nan, 1])}}, "non-finite"),
        ({"tensors": {"row": torch.tensor([3e38, 3e38, -math.inf])}}, "non-finite"),
        ({"values": {"loss": "1", "seconds": 0}}, "not a number"),
        ({"values": {"loss": 1e300, "seconds": 0}}, "absurd loss"),
        ({"values": {"loss": 1, "seconds": math.nan}}, "absurd seconds"),
    ],
)
def test_a_bad_reply_is_rejected_and_counts_against_f_unless_it_only_overflows(changes, detail):
    failure = failure_of(Message(**vars(GOOD) | changes), GOOD)
    assert failure.kind == "rejected" and detail in failure.detail
    assert failure.proven != failure.overflow == detail.startswith(("non-finite", "absurd"))


def test_a_huge_finite_row_is_valid_even_if_its_sum_overflows():
    reply = Message("grad", 5, {"row": torch.full((3,), 3e38)}, GOOD.values)
    assert failure_of(reply, GOOD) is None


def test_tensors_that_share_memory_travel_apart():
    whole = torch.arange(100.0)
    frame = encode(Message("grad", 1, {"a": whole, "b": whole, "part": whole[:2]}))
    check_frame(frame)
    assert [tensor.untyped_storage().nbytes() for tensor in frame.tensors] == [400, 400, 8]
