"""What a session and a handshake keep secret, and what they refuse."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd.config.cluster import Peer
from quorumsgd.messages import Message
from quorumsgd.transport.credentials import Credentials, own_release
from quorumsgd.transport.frames import Frame, Refused, encode
from quorumsgd.transport.keys import new_keyrings
from quorumsgd.transport.tensorpipe.cipher import PIECE_BYTES, TAG_BYTES, MessageCipher
from quorumsgd.transport.tensorpipe.handshake import Handshake
from quorumsgd.transport.tensorpipe.session import REPLY, REQUEST, Session

KEY, ANY_NUMBER = b"k" * 32, range(100)
SESSION = Session(KEY, b"x")
SERVER, WORKER = Peer("server", 0), Peer("worker", 0)
SEALED_PIECE = PIECE_BYTES + TAG_BYTES


def sealed(*tensors, number=7):
    message = Message("grad", 5, {f"t{index}": tensor for index, tensor in enumerate(tensors)})
    return SESSION.seal(encode(message), REPLY, number)


def refusal_of(frame, session=SESSION, direction=REPLY, numbers=ANY_NUMBER):
    with pytest.raises(Refused) as refusal:
        session.open(frame, direction, numbers)
    return refusal.value


@pytest.mark.parametrize("nbytes", [0, 1, PIECE_BYTES - 1, PIECE_BYTES, PIECE_BYTES + 1, 3 * PIECE_BYTES + 5])
def test_a_tensor_of_any_number_of_pieces_arrives_whole_and_the_senders_is_untouched(nbytes):
    tensor = torch.randint(256, (nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    before = tensor.clone()
    _, message = SESSION.open(sealed(tensor), REPLY, ANY_NUMBER)
    assert message.tensors["t0"].equal(before) and tensor.equal(before)


def test_each_piece_is_aes_gcm_with_its_place_as_the_nonce():
    expected = b""
    for place, length in enumerate([PIECE_BYTES, 3]):
        encryptor = Cipher(algorithms.AES(KEY), modes.GCM(bytes(11) + bytes([place]))).encryptor()
        expected += encryptor.update(bytes(length)) + encryptor.finalize() + encryptor.tag
    encrypted = MessageCipher(KEY).encrypt_tensor(torch.zeros(PIECE_BYTES + 3, dtype=torch.uint8))
    assert encrypted.numpy().tobytes() == expected


def test_no_keystream_is_used_twice_even_under_one_number():
    zeros = torch.zeros(2 * PIECE_BYTES, dtype=torch.uint8)  # whose encryption is the keystream
    frames = [sealed(zeros, zeros, number=7), sealed(zeros, zeros, number=7)]
    pieces = [piece for frame in frames for tensor in frame.tensors for piece in tensor.split(SEALED_PIECE)]
    assert len({piece[:16].numpy().tobytes() for piece in pieces}) == 8


@given(st.data())
def test_any_changed_bit_is_noticed(data):
    frame = sealed(torch.ones(3))
    content, head = bytearray(frame.data + frame.tensors[0].numpy().tobytes()), len(frame.data)
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert not refusal_of(Frame(bytes(content[:head]), [torch.frombuffer(content[head:], dtype=torch.uint8)])).proven


@pytest.mark.parametrize(
    "other",
    [
        {"session": Session(b"o" * 32, b"x")},
        {"session": Session(None, b"x")},
        {"session": Session(KEY, b"y")},
        {"direction": REQUEST},
        {"numbers": range(8, 9)},
    ],
    ids=["key", "no key", "connection", "direction", "number"],
)
def test_a_frame_fits_only_its_key_connection_direction_and_number(other):
    assert not refusal_of(sealed(torch.ones(3)), **other).proven  # anyone on the path could have done it


CHANGES = {
    "tensors swapped": lambda one, two: [two, one],
    "a tensor dropped": lambda one, two: [one],
    "a tensor added": lambda one, two: [one, two, two.clone()],
    "pieces swapped": lambda one, two: [one.roll(SEALED_PIECE), two],
    "a piece dropped": lambda one, two: [one[:SEALED_PIECE], two],
    "another dtype": lambda one, two: [one.view(torch.int32), two],
    "another shape": lambda one, two: [one.view(2, -1), two],
    "unaligned": lambda one, two: [torch.cat([one[:1], one])[1:], two],
    "another message's": lambda one, two: [one, sealed(*[torch.ones(PIECE_BYTES // 2)] * 2).tensors[1]],
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensors_and_their_pieces_fit_only_their_own_place(change):
    frame = sealed(*[torch.ones(PIECE_BYTES // 2)] * 2)  # of two pieces each
    assert not refusal_of(Frame(frame.data, CHANGES[change](*frame.tensors))).proven


@pytest.mark.parametrize("outline", [b"[", b"{}", b"[[99, 1]]", b"[[0, -1]]", b"[[0, 0, %d]]" % 2**70])
def test_a_bad_outline_under_the_right_key_is_the_peers_own_fault(outline):
    head = SESSION.seal_bytes(outline + b'\n["grad", 5, ["row"], {}]', REPLY, 7)
    assert refusal_of(Frame(head, [torch.empty(0, dtype=torch.uint8)])).proven


@pytest.fixture
def sides():
    """The two ends of a new connection, before their handshake."""
    rings, ends = new_keyrings(1, 1), socket.socketpair()
    with ends[0], ends[1]:
        yield [Handshake(end, Credentials(me, {}, rings[me])) for end, me in zip(ends, (SERVER, WORKER), strict=True)]


def introduce(server, worker):
    with ThreadPoolExecutor() as pool:
        servers_side = pool.submit(server.introduce, [WORKER])
        worker.introduce([SERVER])
        servers_side.result()


def test_a_line_of_the_handshake_is_secret_and_is_heard_once_and_only_by_the_other_side(sides):
    server, worker = sides
    introduce(server, worker)
    server.say("where", {"peer": "a known text"})
    line = worker.connection.recv(4096, socket.MSG_PEEK)
    assert b"a known text" not in base64.b64decode(json.loads(line)["sealed"])
    assert worker.hear("where") == {"peer": "a known text"}
    for sender, hearer in ((server, worker), (worker, server)):  # a replay, and a reflection
        sender.connection.sendall(line)
        with pytest.raises(Refused):
            hearer.hear("where")


@pytest.mark.parametrize("public", [None, 5, "xy", "ab", "00" * 32])
def test_a_public_key_that_is_none_is_refused(sides, public):
    server, worker = sides
    first_line = own_release() | {"name": WORKER.slug, "keyed": True, "public": public}
    worker.connection.sendall(json.dumps(first_line).encode() + b"\n")
    with pytest.raises(Refused, match="does not speak this protocol"):
        server.introduce([WORKER])
