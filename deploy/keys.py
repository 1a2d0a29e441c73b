"""Writes a job's key files."""

import os
from pathlib import Path

from quorumsgd.errors import InputError
from quorumsgd.transport.keys import key_file, keyring_text, new_keyrings


def write_private(path: Path, text: str) -> None:
    """Write a new file that only its owner can ever have read."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)


def write_keys(folder: Path, servers: int, workers: int) -> list[Path]:
    """Write a file for each process that only its owner can read, and that holds only that process's keys."""
    texts = {key_file(folder, peer): keyring_text(ring) for peer, ring in new_keyrings(servers, workers).items()}
    if taken := next((path for path in texts if os.path.lexists(path)), None):
        raise InputError(f"{taken} exists, and a running job may depend on it. Choose another folder, or delete it.")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in texts.items():
            write_private(path, text)
    except OSError as error:
        raise InputError(f"cannot write keys to {folder}: {error.strerror}. Choose another folder.") from None
    return list(texts)
