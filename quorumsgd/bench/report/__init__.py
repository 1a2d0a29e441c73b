"""`quorumsgd report`: one self-contained page for a grid or a run, with its tables and figures as files too."""

from pathlib import Path

from quorumsgd.bench.record import MANIFEST, Manifest
from quorumsgd.bench.report.grid_page import grid_page
from quorumsgd.bench.report.page import write_page
from quorumsgd.bench.report.results import Results
from quorumsgd.bench.report.run_page import run_page
from quorumsgd.errors import InputError
from quorumsgd.record.json_lines import METRICS
from quorumsgd.record.layout import CONFIG, results_folder
from quorumsgd.record.lock import is_locked
from quorumsgd.system.files import write_text


def write_report(folder: Path, score: str | None = None) -> Path:
    """`score` names what a grid's cells are ranked by, as `--score` does."""
    if (folder / MANIFEST).is_file():
        results = Results(Manifest.read(folder), folder, score)
        write_text(folder / "results.csv", results.as_table().csv())
        return write_page(grid_page(results), folder)
    run = results_folder(folder)
    is_starting = (run / CONFIG).is_file() and is_locked(run)
    if not is_starting and not (run / METRICS).is_file():
        raise InputError(f"{folder} holds neither a run nor a benchmark. Name the folder that was given as --out.")
    if score is not None:
        raise InputError(f"--score ranks a grid's cells, but {folder} holds one run. Leave --score out.")
    return write_page(run_page(run), folder)
