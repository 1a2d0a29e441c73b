"""Where each server writes under a run's folder, and which of them has the result. It needs no torch."""

from pathlib import Path

from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError

CONFIG, SUMMARY, MODEL, UNDO = "config.yaml", "summary.json", "model.safetensors", "undo"
CARD, CARD_FILES = "model.json", "model-files"


def server_folder(out: Path, rank: int) -> Path:
    return out / f"server-{rank}" if rank else out


def server_folders(out: Path) -> list[Path]:
    """Return the folders of the servers that have written here, by rank."""
    others = sorted(out.glob("server-*"), key=lambda folder: (len(folder.name), folder.name))
    return [folder for folder in (out, *others) if (folder / CONFIG).is_file()]


def results_folder(out: Path) -> Path:
    """Return the folder of the first honest server that has ended the run, or else the first folder."""
    folders = server_folders(out)
    if len(folders) > 1:
        config = load_config(folders[0] / CONFIG)
        attackers = 0 if config.server_attack.is_named("none") else config.f_servers
        for rank in range(config.servers - attackers):
            if (server_folder(out, rank) / SUMMARY).exists():
                return server_folder(out, rank)
    return next(iter(folders), out)


def config_to_resume(out: Path) -> Path:
    if not (out / CONFIG).is_file():
        raise InputError(
            f"{out} holds no run to resume. Check the folder's name, or name a config to start a new run there."
        )
    return out / CONFIG


def refuse_a_shards_folder(out: Path) -> None:
    if not server_folders(out) and any(out.glob("server-*/parts")):
        raise InputError(f"{out} is a shard's folder, with only its parts of the checkpoints. Name that of shard 0.")
