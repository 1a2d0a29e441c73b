"""Finding the files of a published data set, and downloading them once if the user wants that."""

import fcntl
import logging
import socket
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.errors import InputError, cause
from quorumsgd.system.files import cache_home

log = logging.getLogger("quorumsgd")


@dataclass(frozen=True)
class Published:
    name: str
    files: tuple[str, ...]
    subfolders: tuple[str, ...]  # where else under the root they may lie; a download puts them in the first
    torchvision: str | None = None  # the class that can download them
    archive: str | None = None  # or the address of an archive that holds them
    installed: Path | None = None  # where a system package puts them

    def find(self, root: Path | None, download: bool | None) -> list[Path]:
        """Return the files. A root that the user named is not downloaded to unless `download` says so."""
        if root is None and self.installed is not None and self.installed.is_dir():
            root = self.installed
        download = root is None if download is None else download
        root = root or cache_home() / "data"
        if download and (self._missing(root) or self._marker(root).exists()):
            self._download(root)
        if missing := self._missing(root):
            raise InputError(f"data.root: {self._folder(root)} lacks {', '.join(missing)}.\n{self._advice(root)}")
        return [path for name in self.files if (path := _present(self._folder(root), name))]

    def _folder(self, root: Path) -> Path:
        folders = [root, *(root / name for name in self.subfolders)]
        return max(folders, key=lambda folder: sum(bool(_present(folder, name)) for name in self.files))

    def _missing(self, root: Path) -> list[str]:
        return [name for name in self.files if not _present(self._folder(root), name)]

    def _marker(self, root: Path) -> Path:
        return root / f".{self.name}.downloading"

    def _advice(self, root: Path, offline: bool = False) -> str:
        other = "set data.root to the folder that holds them" + ("" if offline else ", or set data.download to true")
        return f"Put the {self.name} files {', '.join(self.files)} in {self._folder(root)}, or {other}."

    def _download(self, root: Path) -> None:
        timeout = socket.getdefaulttimeout()
        try:
            root.mkdir(parents=True, exist_ok=True)
            with (root / f".{self.name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # other processes wait here, and then find the files
                if self._missing(root) or self._marker(root).exists():
                    log.warning(f"downloading {self.name} to {root}")
                    self._marker(root).touch()  # unpacked files are not to be trusted while it exists
                    socket.setdefaulttimeout(30)
                    with redirect_stdout(sys.stderr):
                        self._fetch(root)
                    self._marker(root).unlink()
        except Exception as error:
            if len(self._missing(root)) == len(self.files) and root.is_dir():
                self._marker(root).unlink(missing_ok=True)
            problem = " ".join(cause(error).split())
            raise InputError(f"data: cannot download {self.name} ({problem}).\n{self._advice(root, True)}") from error
        finally:
            socket.setdefaulttimeout(timeout)

    def _fetch(self, root: Path) -> None:
        from torchvision import datasets

        if self.torchvision is not None:
            getattr(datasets, self.torchvision)(root, download=True)
        else:
            datasets.utils.download_and_extract_archive(self.archive, root)


def _present(folder: Path, name: str) -> Path | None:
    """Find a file, packed or unpacked."""
    return next((path for path in (folder / name, folder / name.removesuffix(".gz")) if path.exists()), None)
