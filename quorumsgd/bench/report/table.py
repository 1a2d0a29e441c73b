"""A table, and its text as CSV, Markdown and LaTeX. In each, a user's names stay text."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quorumsgd.system.text_files import for_spreadsheet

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
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "−": "$-$",
    "∞": r"$\infty$",
    "ℓ": r"$\ell$",
    "ϵ": r"$\epsilon$",
    "ϑ": r"$\vartheta$",
    "ϕ": r"$\phi$",
    "ς": r"$\varsigma$",
}
_LATEX |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
_LATEX |= {char: rf"\textsubscript{{{digit}}}" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")}
_LATEX |= {char: rf"\textsuperscript{{{digit}}}" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
# pdfLaTeX has Greek only in mathematics, and no command for a letter that looks Latin.
for _letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":
    _name = unicodedata.name(_letter).split()[-1].replace("LAMDA", "LAMBDA")
    _LATEX[_letter] = f"$\\{_name.title() if _letter.isupper() else _name.lower()}$"


@dataclass(frozen=True)
class Number:
    """A mean, with its deviation if there was more than one value."""

    value: float | None
    deviation: float | None = None
    digits: str = ".1f"
    marks: str = ""
    absent: str = ""  # what to say if there is no value
    success: float | None = None  # of the attack that this score was measured under, in percent
    is_best: bool = False

    @property
    def rounded(self) -> float | None:
        """Without the trail of nines that scaling to a percentage leaves."""
        return None if self.value is None else float(f"{self.value:.12g}")

    @property
    def mean_text(self) -> str:
        return self.absent if self.value is None else self._worded(self.value) + self.marks

    @property
    def deviation_text(self) -> str:
        return "" if self.deviation is None else f"± {self._worded(self.deviation)}"

    @property
    def success_text(self) -> str:
        return "" if self.success is None else f"(success {self.success:.0f}%)"

    def __str__(self) -> str:
        return " ".join(filter(None, [self.mean_text, self.deviation_text, self.success_text]))

    def _worded(self, value: float) -> str:
        """A score that has blown up would have dozens of digits."""
        is_huge = abs(value) >= 1e5 and self.digits.endswith("f")
        return format(value, self.digits.partition(".")[0] + ".2g" if is_huge else self.digits)


def with_best(numbers: Sequence[Number], sign: int) -> list[Number]:
    """Mark the highest, or with -1 the lowest, and all that read the same. One with a mark cannot be the best."""
    sound = [number for number in numbers if number.value is not None and not number.marks]
    if not sound or len({number.mean_text for number in numbers}) < 2:
        return list(numbers)
    best = max(sound, key=lambda number: sign * (number.value or 0)).mean_text
    return [replace(number, is_best=number.mean_text == best) for number in numbers]


Entry = str | float | Number | None


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Entry]]

    @classmethod
    def of_columns(cls, columns: Mapping[str, Sequence[Entry]]) -> "Table":
        return cls(list(columns), list(zip(*columns.values(), strict=True)))

    def csv(self) -> str:
        """Numbers stay numbers, so a deviation and a mark each get a column of their own."""
        columns: list[list[str | float | None]] = []
        for index, heading in enumerate(self.headings):
            entries = [row[index] for row in self.rows]
            columns.append([heading, *(entry.rounded if isinstance(entry, Number) else entry for entry in entries)])
            numbers = [entry if isinstance(entry, Number) else Number(None) for entry in entries]
            if any(number.deviation is not None for number in numbers):
                columns.append([f"{heading} deviation", *(number.deviation for number in numbers)])
            if any(number.success is not None for number in numbers):
                columns.append([f"{heading} attack success", *(number.success for number in numbers)])
            if any(notes := [number.absent if number.value is None else number.marks for number in numbers]):
                columns.append([f"{heading} note", *notes])
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(for_spreadsheet, row) for row in zip(*columns, strict=True))
        return text.getvalue()

    def markdown(self) -> str:
        heading, *rows = (list(map(_in_markdown, row)) for row in (self.headings, *self.rows))
        return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))

    def latex(self) -> str:
        """It needs the package booktabs."""
        heading, *rows = (" & ".join(map(_in_latex, row)) + r" \\" for row in (self.headings, *self.rows))
        alignment = "".join("r" if self.is_numeric(index) else "l" for index in range(len(self.headings)))
        rules = [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *rules, r"\end{tabular}", ""])

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number | int | float) for row in self.rows)


def _in_markdown(entry: Entry) -> str:
    return re.sub(r"([\\`*_<>&|\[\]~$])", r"\\\1", _one_line(entry))


def _in_latex(entry: Entry) -> str:
    if not isinstance(entry, Number):
        text = "".join(char for char in _one_line(entry) if char.isprintable())
        return "".join(_LATEX.get(char, char) for char in text)
    mean, *rest = map(_in_latex, (re.sub("^-", "−", entry.mean_text), entry.deviation_text, entry.success_text))
    return " ".join(filter(None, [rf"\textbf{{{mean}}}" if entry.is_best else mean, *rest]))


def _one_line(entry: Entry) -> str:
    return "" if entry is None else " ".join(str(entry).split())
