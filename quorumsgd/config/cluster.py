"""Where a cluster's processes listen."""

import re
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import PlainSerializer, PlainValidator

from quorumsgd.config.values import Section

Role = Literal["server", "worker"]
_ADDRESS = re.compile(
    r"(?:(?P<host>(?!-)(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?)|\[(?P<ipv6>[0-9a-fA-F:.]+)\]):(?P<port>[0-9]{1,5})", re.ASCII
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Peer(NamedTuple):
    role: Role
    rank: int

    def __str__(self) -> str:
        return f"{self.role} {self.rank}"

    @property
    def slug(self) -> str:
        return f"{self.role}-{self.rank}"


def all_peers(servers: int, workers: int) -> list[Peer]:
    return [*(Peer("server", rank) for rank in range(servers)), *(Peer("worker", rank) for rank in range(workers))]


def read_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    match = _ADDRESS.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is not None and 0 < int(match["port"]) < 65536:
        with suppress(ValueError):
            return Address((match["host"] or str(IPv6Address(match["ipv6"]))).lower(), int(match["port"]))
    raise ValueError("should be a host name or address, a colon and a port, as in node1:29501 or '[fd00::1]:29501'")


AddressField = Annotated[Address, PlainValidator(read_address), PlainSerializer(str)]


class Cluster(Section):
    servers: tuple[AddressField, ...] = ()  # under rpc a lone server does not listen, and needs no address
    workers: tuple[AddressField, ...] = ()  # under grpc they do not listen
    master: AddressField | None = None  # in place of the lists: where everyone announces itself to server 0
