"""`quorumsgd report`: one self-contained page for a grid or a run, with its tables and figures as files too."""

from pathlib import Path

from quorumsgd.bench.record import MANIFEST, Manifest
from quorumsgd.bench.report.grid_page import grid_page
from quorumsgd.bench.report.page import write_page
from quorumsgd.bench.report.results import Results
from quorumsgd.bench.report.run_page import run_page
from quorumsgd.errors import InputError
from quorumsgd.record.layout import results_folder
from quorumsgd.system.files import write_text


def write_report(folder: Path) -> Path:
    if (folder / MANIFEST).is_file():
        results = Results(Manifest.read(folder), folder)
        write_text(folder / "results.csv", results.as_table().csv())
        return write_page(grid_page(results), folder)
    if ((run := results_folder(folder)) / "metrics.jsonl").is_file():
        return write_page(run_page(run), folder)
    raise InputError(f"{folder} holds neither a run nor a benchmark. Name the folder that was given as --out.")
