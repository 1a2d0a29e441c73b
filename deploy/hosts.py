"""Which host each process runs on, from host files or from the config."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from quorumsgd.config.cluster import Address, Peer
from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError, shown
from quorumsgd.system.text_files import read_text

FIRST_PORT = 29500
MOST_FILE_BYTES, MOST_SEATS = 1 << 20, 10_000
_LINE = re.compile(
    r"(?:(?P<user>\w[\w.@-]*)@)?(?P<host>\w[\w.-]*)(?::(?P<port>[0-9]{1,5}))?"
    r"(?:\s+(?:slots\s*=\s*(?P<slots>[0-9]{1,4})|max[-_]slots\s*=\s*[0-9]+))*",
    re.ASCII | re.IGNORECASE,
)


class Seat(NamedTuple):
    user: str | None
    host: str
    port: int | None  # the job's, not ssh's

    @property
    def login(self) -> str:
        return self.host if self.user is None else f"{self.user}@{self.host}"


def read_hosts(path: Path) -> list[Seat]:
    """Read a line as `host`, `user@host` or `host:port`, and Open MPI's `slots=N` as that many processes."""
    if not path.is_fifo() and path.exists() and (not path.is_file() or path.stat().st_size > MOST_FILE_BYTES):
        raise InputError(f"{path} is no host file, which has at most {MOST_FILE_BYTES:,} bytes. Check the path.")
    seats: list[Seat] = []
    for number, line in enumerate(read_text(path, "the host file").splitlines(), 1):
        text = " ".join(line.partition("#")[0].split())
        if not text:
            continue
        match = _LINE.fullmatch(text)
        if match is None:
            raise InputError(f"line {number} of {path} is {shown(text)}. Write host, user@host or host:port.")
        port, slots = int(match["port"] or 0), int(match["slots"] or 1)
        if match["port"] and not 0 < port <= 65536 - slots or len(seats) + slots > MOST_SEATS:
            raise InputError(f"line {number} of {path} is {shown(text)}, with no port or too many slots. Mend it.")
        seats += [Seat(match["user"], match["host"], port + slot if port else None) for slot in range(slots)]
    return seats


def seats_of(job: Config, files: dict[str, Path | None]) -> dict[Peer, Seat]:
    seats: dict[Peer, Seat] = {}
    for role in ("server", "worker"):
        roles, key = f"{role}s", job.key_that_counts(f"{role}s")
        if path := files[roles]:
            listed, source = read_hosts(path), str(path)
        else:
            listed, source = [Seat(None, *address) for address in getattr(job.cluster, roles, ())], f"cluster.{roles}"
        if len(listed) != getattr(job, key):
            fix = f"List one host for each, or add --set {key}={len(listed)}." if listed else f"Add --{roles} FILE."
            raise InputError(f"{key} is {getattr(job, key)}, but {source} lists {len(listed)}. {fix}")
        seats |= {Peer(role, rank): seat for rank, seat in enumerate(listed)}
    return seats


def with_ports(hosts: Sequence[tuple[str, int | None]]) -> list[str]:
    """Give each process without a port the lowest one that is not listed for its host."""
    taken, addresses = set(hosts), []
    for host, port in hosts:
        port = port or next(port for port in count(FIRST_PORT) if (host, port) not in taken)
        taken.add((host, port))
        addresses.append(str(Address(host, port)))
    return addresses
