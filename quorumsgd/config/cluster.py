"""Where a cluster's processes listen."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Peer(NamedTuple):
    role: Literal["server", "worker"]
    rank: int

    def __str__(self) -> str:
        return f"{self.role} {self.rank}"

    @property
    def slug(self) -> str:
        return f"{self.role}-{self.rank}"


def read_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    match = (
        re.fullmatch(r"((?!-)(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):([0-9]{1,5})", value.strip(), re.ASCII)
        if isinstance(value, str)
        else None
    )
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError("should be a host name or IPv4 address, a colon and a port, as in node1:29501")
    return Address(match[1].lower(), int(match[2]))


AddressField = Annotated[Address, PlainValidator(read_address), PlainSerializer(str)]


class Cluster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    servers: tuple[AddressField, ...] = ()  # a lone server does not listen, and needs no address
    workers: tuple[AddressField, ...] = ()
    master: AddressField | None = None  # in place of the lists: where everyone announces itself to server 0
