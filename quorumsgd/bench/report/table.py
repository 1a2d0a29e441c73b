"""A table, and its text as CSV, Markdown and LaTeX. In each, a user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line's end it would open an argument
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$\dagger$",
}


@dataclass(frozen=True)
class Number:
    """A mean, with its deviation if there was more than one value."""

    value: float | None
    deviation: float | None = None
    digits: str = ".1f"
    marks: str = ""
    absent: str = ""  # what to say if there is no value

    @property
    def rounded(self) -> float | None:
        """Without the trail of nines that scaling to a percentage leaves."""
        return None if self.value is None else float(f"{self.value:.12g}")

    @property
    def mean_text(self) -> str:
        return self.absent if self.value is None else f"{self.value:{self.digits}}{self.marks}"

    @property
    def deviation_text(self) -> str:
        return "" if self.deviation is None else f"± {self.deviation:{self.digits}}"

    def __str__(self) -> str:
        return f"{self.mean_text} {self.deviation_text}".strip()


Entry = str | float | Number | None


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Entry]]

    def texts(self) -> list[list[str]]:
        return [["" if entry is None else str(entry) for entry in row] for row in (self.headings, *self.rows)]

    def csv(self) -> str:
        """Numbers stay numbers, so a deviation and a mark each get a column of their own."""
        columns: list[list[str | float | None]] = []
        for index, heading in enumerate(self.headings):
            entries = [row[index] for row in self.rows]
            columns.append([heading, *(entry.rounded if isinstance(entry, Number) else entry for entry in entries)])
            numbers = [entry if isinstance(entry, Number) else Number(None) for entry in entries]
            if any(number.deviation is not None for number in numbers):
                columns.append([f"{heading} deviation", *(number.deviation for number in numbers)])
            if any(notes := [number.absent if number.value is None else number.marks for number in numbers]):
                columns.append([f"{heading} note", *notes])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            map(_for_spreadsheet, row) for row in zip(*columns, strict=True)
        )
        return text.getvalue()

    def markdown(self) -> str:
        heading, *rows = (
            [re.sub(r"([\\`*_<>&|\[\]~$])", r"\\\1", _one_line(text)) for text in row] for row in self.texts()
        )
        return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))

    def latex(self) -> str:
        heading, *rows = (
            " & ".join("".join(_LATEX.get(char, char) for char in _one_line(text)) for text in row) + r" \\"
            for row in self.texts()
        )
        alignment = "".join("r" if self.is_numeric(index) else "l" for index in range(len(self.headings)))
        return "\n".join(
            [
                rf"\begin{{tabular}}{{{alignment}}}",
                r"\hline",
                heading,
                r"\hline",
                *rows,
                r"\hline",
                r"\end{tabular}",
                "",
            ]
        )

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number | int | float) for row in self.rows)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _for_spreadsheet(entry: str | float | None) -> str | float | None:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(entry, str) or re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", entry):
        return entry
    entry = entry.replace("\r", " ")
    return f"'{entry}" if entry.lstrip().startswith(("=", "+", "-", "@")) else entry
