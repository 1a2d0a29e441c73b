"""The folder in which a site keeps its copy of the model. All but the weights comes from the site's own plan."""

import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quorumsgd.errors import InputError
from quorumsgd.plan.model_card import write_card
from quorumsgd.plan.plan import Plan
from quorumsgd.record.best import BEST
from quorumsgd.record.layout import CARD, CARD_FILES, MODEL, SUMMARY
from quorumsgd.record.model_card import read_card
from quorumsgd.record.model_file import write_model
from quorumsgd.record.summary import FORMAT, read_summary
from quorumsgd.system.files import strict_json, write_text
from quorumsgd.worker.final_model import Delivered, Keep

log = logging.getLogger("quorumsgd")

FILES = (SUMMARY, MODEL, BEST, CARD_FILES)  # besides the card, which marks the folder as a copy


def check_folder(folder: Path) -> None:
    """It must be new or empty, or hold a site's copy."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to {existing}. Choose another --out.")
        if folder.exists() and any(folder.iterdir()) and not _holds_a_copy(folder):
            raise InputError(f"{folder} holds other files than a site's copy of a model. Choose another --out.")
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}. Choose another --out.") from None


@dataclass(frozen=True)
class SiteCopy:
    plan: Plan
    rank: int
    folder: Path

    def keep(self, delivered: Delivered) -> None:
        """The summary comes last, so a folder that has one is whole."""
        folder = self.folder
        check_folder(folder)
        if (folder / SUMMARY).exists():
            self._set_aside_unless_of(delivered.sha256)
        folder.mkdir(parents=True, exist_ok=True)
        card = write_card(self.plan, folder, site=self.rank)
        if delivered.best is not None:
            write_model(delivered.best, folder / BEST)
        sha256 = write_model(delivered.state, folder / MODEL)
        if sha256 != delivered.sha256:
            log.warning(
                "the copy has the server's trained weights, but its file has another SHA-256. "
                "Compare the frozen weights, and the versions of safetensors."
            )
        summary = {"format": FORMAT, "status": "finished", "steps": delivered.step, "site": self.rank}
        summary |= {"preprocessing": card.preprocessing, "model_sha256": sha256, "workers": []}
        write_text(folder / SUMMARY, strict_json(summary, indent=2) + "\n")
        log.info(f"worker {self.rank} has the model in {folder}.")

    def _set_aside_unless_of(self, sha256: str) -> None:
        """The folder itself stays, since it may be a mount point."""
        with suppress(InputError):
            if read_summary(self.folder).get("model_sha256") == sha256:
                return
        earlier = Path(tempfile.mkdtemp(prefix=f"until-{time.strftime('%Y%m%d-%H%M%S')}-", dir=self.folder))
        shutil.copy(self.folder / CARD, earlier)
        for name in FILES:
            with suppress(FileNotFoundError):
                (self.folder / name).rename(earlier / name)
        log.info(f"{self.folder} held an earlier model, which is now in {earlier}.")


def keeping_in(folder: Path | None, plan: Plan, rank: int) -> Keep | None:
    """Without a folder it is `runs/site-RANK`. A site trains even if that one cannot be used."""
    if folder is None:
        folder = Path("runs", f"site-{rank}")
        try:
            check_folder(folder)
        except InputError as error:
            log.warning(f"worker {rank} will keep no copy of the model: {error}")
            return None
    return SiteCopy(plan, rank, folder).keep


def _holds_a_copy(folder: Path) -> bool:
    with suppress(InputError):
        return read_card(folder).site is not None
    return False
