"""Where a cluster's processes listen."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _read_address(value: Any) -> Address:
    if isinstance(value, Address):
        return value
    match = (
        re.fullmatch(r"([A-Za-z0-9_][A-Za-z0-9_.-]*):([0-9]{1,5})", value.strip()) if isinstance(value, str) else None
    )
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError("should be a host name or IPv4 address, a colon and a port, as in node1:29501")
    return Address(match[1].lower(), int(match[2]))


Listed = tuple[Annotated[Address, PlainValidator(_read_address), PlainSerializer(str)], ...]


class Cluster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    servers: Listed = ()  # a lone server does not listen, and needs no address
    workers: Listed = ()
