"""A report's parts, and writing them: `report.html`, and under `report/` each table and figure by itself."""

import base64
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from quorumsgd.bench.report.figures import STYLE
from quorumsgd.bench.report.scales import Shades
from quorumsgd.bench.report.table import Number, Table
from quorumsgd.system.files import replacing, write_text, writing

log = logging.getLogger("quorumsgd")

INDEX = ".written"  # lists the files under report/ that are ours, so that outdated ones can go and the user's stay


@dataclass(frozen=True)
class Part:
    name: str  # of its files
    title: str
    caption: str = ""
    table: Table | None = None
    figure: Callable[[], Figure] | None = None
    pages: Callable[[], Iterable[Figure]] | None = None  # of its PDF, if that is not the figure as it is
    shades: Shades | None = None  # with these the page shows the table in colour, and the figure is only a file
    image: bytes | None = None  # a PNG
    folded: bool = False


@dataclass(frozen=True)
class Page:
    title: str
    facts: Sequence[str]
    sections: dict[str, list[Part]]
    warning: str = ""
    config: str = ""


def write_page(page: Page, folder: Path) -> Path:
    images: dict[str, str] = {}
    written: dict[str, bytes] = {}
    heard: list[warnings.WarningMessage] = []
    for part in (part for parts in page.sections.values() for part in parts):
        if part.table is not None:
            texts = {"csv": part.table.csv(), "md": part.table.markdown(), "tex": part.table.latex()}
            written |= {f"{part.name}.{suffix}": text.encode(errors="replace") for suffix, text in texts.items()}
        if part.figure is not None:
            with warnings.catch_warnings(record=True) as of_figure:
                warnings.filterwarnings("always", "Glyph")
                drawn = _drawn(part.figure, "png" if part.shades else "svg", part.pages)
            heard += of_figure
            if "svg" in drawn:
                images[part.name] = _data_url("svg+xml", drawn.pop("svg"))
            written |= {f"{part.name}.{suffix}": content for suffix, content in drawn.items()}
        if part.image is not None:
            images[part.name] = _data_url("png", part.image)
    if any(str(each.message).startswith("Glyph") for each in heard):
        log.warning(
            "the figures show boxes for letters that their font lacks. "
            "Set font.family in a matplotlibrc to a font that has them, or change the labels."
        )
    _replace_files(folder / "report", written)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.tests["figure"] = lambda entry: isinstance(entry, Number)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    write_text(folder / "report.html", template.render(page=page, images=images).encode(errors="replace").decode())
    return folder / "report.html"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:60]


def _drawn(draw: Callable[[], Figure], suffix: str, pages: Callable[[], Iterable[Figure]] | None) -> dict[str, bytes]:
    picture, document = io.BytesIO(), io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout")  # a very long name
        figure = draw()
        figure.savefig(picture, format=suffix, dpi=200)
        figure.set_layout_engine("none")  # laying it out is most of the work, and once is enough
        with PdfPages(document) as pdf:
            for page in pages() if pages else [figure]:
                pdf.savefig(page, dpi=200)
    return {suffix: picture.getvalue(), "pdf": document.getvalue()}


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
        earlier = (folder / INDEX).read_text().split() if (folder / INDEX).exists() else []
        for path in folder.iterdir():
            if path.name in earlier and path.name not in contents:
                path.unlink(missing_ok=True)
        for name, content in (contents | {INDEX: "\n".join(contents).encode()}).items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)
