"""Messages in pieces: what is cut is joined again, and no other bytes do more than get refused."""

import json
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quorumsgd.messages import DTYPES, Message
from quorumsgd.transport.frames import Refused
from quorumsgd.transport.pieces import MOST_PIECE_BYTES, PIECE_BYTES, CutShort, Garbled, Limit, SpareMemory, cut, join

ROOMY = Limit(1 << 24)
SHAPES = st.one_of(st.lists(st.integers(0, 5), max_size=3), st.just([PIECE_BYTES // 4]), st.just([PIECE_BYTES + 1]))


def joined(pieces, limit=ROOMY, empty=torch.empty):
    pieces = iter(pieces)
    return join(next(pieces), pieces, limit, empty)


def head(outline, header=b'["grad", 1, ["row"], {}]'):
    text = json.dumps(outline).encode()
    return struct.pack(">IIQI", len(header), len(text), 0, 0) + header + text


@given(st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES), max_size=3))
def test_a_message_arrives_as_it_was_sent(kinds):
    tensors = {f"t{index}": (9 * torch.rand(shape)).to(dtype) for index, (dtype, shape) in enumerate(kinds)}
    pieces = list(cut(Message("grad", 7, tensors, {"loss": 0.5}), reply_limit=Limit(12, 3)))
    message, reply_limit = joined(pieces, Limit(1 << 26))
    assert (message.op, message.step, message.values, reply_limit) == ("grad", 7, {"loss": 0.5}, (12, 3))
    assert message.tensors.keys() == tensors.keys() and max(map(len, pieces)) <= MOST_PIECE_BYTES
    assert all(
        message.tensors[name].dtype == sent.dtype and message.tensors[name].equal(sent)
        for name, sent in tensors.items()
    )


def test_a_large_tensors_memory_serves_again_only_once_nothing_sees_it():
    memory = SpareMemory()

    def received(value, rows=2):
        sent = torch.full((rows, PIECE_BYTES // 4), value)
        row = joined(cut(Message("grad", 1, {"row": sent})), empty=memory.empty)[0].tensors["row"]
        assert row.equal(sent)
        return row

    first = received(1.0)
    address, view, array = first.data_ptr(), first[1, 5:], first.numpy()
    del first
    others = [received(2.0)]
    assert view.eq(1).all()
    del view
    others.append(received(3.0))
    assert (array == 1).all()
    del array
    assert received(4.0).data_ptr() == address
    received(5.0, rows=3)


def test_a_message_beyond_the_limit_is_refused_before_any_memory_is_asked_for():
    with pytest.raises(Refused, match="oversized"):
        joined([head([[2, 1], [2, 1 << 40]])], empty=lambda *_, **__: pytest.fail("it has allocated"))


def test_a_body_is_the_tensors_bytes():
    assert joined([head([[2, 2]]) + struct.pack("<2f", 1.5, -2)])[0].tensors["row"].tolist() == [1.5, -2]


def test_a_reply_one_number_too_long_is_refused_on_its_head_alone():
    limit = Limit(4 * PIECE_BYTES, 1)
    (only,) = cut(Message("grad", 1, {"row": torch.zeros(PIECE_BYTES + 1)}), limit)
    with pytest.raises(Refused, match="4,194,308 bytes in 1 tensors, where at most 4,194,304 in 1") as refusal:
        joined([only], limit)
    assert not isinstance(refusal.value, Garbled)


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([b""], Garbled),
        *(([head(outline)], Garbled) for outline in ({}, [[]], [[99]], [[2, -1]], [[2, 1.0]], [[2, 0, 2**40, 2**40]])),
        ([head([[2, 2]]) + bytes(7)], Garbled),
        ([head([[2, PIECE_BYTES]]), b"one byte at a time"], Garbled),
        ([head([[2, PIECE_BYTES]]), bytes(PIECE_BYTES)], CutShort),
    ],
)
def test_a_stream_that_breaks_its_word_is_told_from_one_that_breaks_off(pieces, error):
    with pytest.raises(error):
        joined(pieces)


@settings(max_examples=300)
@given(st.integers(0, 60), st.integers(0, 9), st.binary(max_size=9))
def test_no_change_to_a_message_stores_more_than_the_limit(start, length, inserted):
    sound = head([[2, 3]]) + bytes(12)
    with suppress(Refused):
        assert joined([sound[:start] + inserted + sound[start + length :]], Limit(12, 1))[0].nbytes <= 12
