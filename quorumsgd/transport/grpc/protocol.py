"""What both ends of a stream agree on.

The dialler sends a hello, and the server a welcome. Requests and replies then take turns, each in pieces. Between
them the master may say where the other servers are. The server ends the stream with the status OK when the run is over,
and with FOR_GOOD when dialling again is of no use.
"""

from typing import Any

import grpc

from quorumsgd.transport.credentials import MOST_DESCRIPTION_BYTES
from quorumsgd.transport.pieces import MOST_PIECE_BYTES

SERVICE, METHOD = "quorumsgd.Server", "Attend"
WELCOME = b"welcome"
FOR_GOOD, FOR_NOW = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAVAILABLE
HANDSHAKE_SECONDS = 10
PING_SECONDS = 10  # often enough to keep a NAT's entry
WINDOW_BYTES = 1 << 23  # what a peer may send ahead of being read; it also bounds a stream to this much a round trip
READ_BYTES = 1 << 16  # from the socket at once, so that they are still in the CPU's cache when they are decrypted


def options(deadline: float) -> list[tuple[str, Any]]:
    silence = int(1000 * max(2 * deadline, HANDSHAKE_SECONDS))
    return [
        ("grpc.max_receive_message_length", max(MOST_PIECE_BYTES, MOST_DESCRIPTION_BYTES)),
        ("grpc.compression_enabled_algorithms_bitset", 1),  # none, since a small message could unpack to any size
        ("grpc.http2.bdp_probe", 0),  # it would widen the window without bound
        ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
        ("grpc.http2.max_frame_size", MOST_PIECE_BYTES),
        ("grpc.experimental.tcp_max_read_buffer_size", READ_BYTES),
        ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
        ("grpc.keepalive_timeout_ms", silence),
        ("grpc.http2.ping_timeout_ms", silence),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000 * PING_SECONDS // 2),
    ]
