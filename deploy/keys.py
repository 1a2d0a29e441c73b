"""Writes a job's key files: keys that pairs share for rpc, and certificates for grpc."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.config.cluster import Peer, all_peers
from quorumsgd.errors import InputError, RunError, shown
from quorumsgd.transport.certificates import AUTHORITY, DEFAULT_DAYS, Certificate, certificate_file, read_certificate
from quorumsgd.transport.keys import key_file, keyring_text, new_keyrings
from quorumsgd.transport.revocations import read_revocations, write_revocations

MOST_DAYS = 3650


@dataclass(frozen=True)
class KeyOptions:
    transport: str
    server_processes: int
    workers: int


def file_name(transport: str, peer: Peer) -> str:
    return (certificate_file(Path(), peer.slug) if transport == "grpc" else key_file(Path(), peer)).name


def new_key_texts(job: KeyOptions) -> dict[Peer, str]:
    """For a job that gets new keys at each start, so that its authority is not kept."""
    if job.transport != "grpc":
        return {peer: keyring_text(ring) for peer, ring in new_keyrings(job.server_processes, job.workers).items()}
    authority = Certificate.new_authority()
    return {peer: authority.issue(peer).text for peer in all_peers(job.server_processes, job.workers)}


def write_private(path: Path, text: str) -> None:
    """Write a new file that only its owner can ever have read."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)


def write_keys(folder: Path, job: KeyOptions, days: float = DEFAULT_DAYS) -> list[Path]:
    """Write a file for each process, with only its own keys. Beside an authority, write those that are missing."""
    if job.transport != "grpc":
        return _write_new(folder, {key_file(folder, peer): text for peer, text in new_key_texts(job).items()})
    peers = all_peers(job.server_processes, job.workers)
    _check_days(days)
    path = certificate_file(folder, AUTHORITY)
    if os.path.lexists(path):
        authority, files = read_certificate(folder, AUTHORITY), {}
        peers = [peer for peer in peers if not os.path.lexists(certificate_file(folder, peer.slug))]
        if not peers:
            raise InputError(f"{folder} has every certificate. To replace one, add for example --renew worker-0.")
    elif any(os.path.lexists(certificate_file(folder, peer.slug)) for peer in peers):
        raise InputError(
            f"{folder} has certificates, but not their {path.name}.\n"
            "To add to that job, name the folder that has it with --out. For a new job, name an empty one."
        )
    else:
        authority = Certificate.new_authority()
        files = {path: authority.text}
    issued = {certificate_file(folder, peer.slug): authority.issue(peer, days).text for peer in peers}
    return [written for written in _write_new(folder, files | issued) if written != path]


def renew(folder: Path, job: KeyOptions, name: str, days: float) -> Path:
    peers = {peer.slug: peer for peer in all_peers(job.server_processes, job.workers)}
    slug = name.strip().lower().replace(" ", "-")
    peer = peers.get(f"worker-{slug}" if slug.isdecimal() else slug)
    if peer is None:
        last = f"server-{job.server_processes - 1} or worker-{job.workers - 1}"
        raise InputError(f"--renew is {shown(name)}, which is no process of this job. Name one up to {last}.")
    _check_days(days)
    certificate, path = read_certificate(folder, AUTHORITY).issue(peer, days), certificate_file(folder, peer.slug)
    revoked, draft = read_revocations(folder), path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write_private(draft, certificate.text)
        draft.replace(path)
        write_revocations(folder, revoked | {peer.slug: certificate.holder.serial})
    except (OSError, RunError):
        raise InputError(f"cannot write to {folder}. Run this as its owner.") from None
    return path


def _check_days(days: float) -> None:
    if not 0 < days <= MOST_DAYS:
        raise InputError(f"--days is {days:g}. Give a number above 0, and at most {MOST_DAYS}.")


def _write_new(folder: Path, texts: Mapping[Path, str]) -> list[Path]:
    if taken := next((path for path in texts if os.path.lexists(path)), None):
        raise InputError(f"{taken} exists, and a running job may depend on it. Choose another folder, or delete it.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in texts.items():
            write_private(path, text)
    except OSError as error:
        raise InputError(f"cannot write keys to {folder}: {error.strerror}. Choose another folder.") from None
    return list(texts)
