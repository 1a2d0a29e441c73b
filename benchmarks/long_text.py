"""What a long text costs: to tokenize it, beside the tokenizer alone, and to start again. It needs `fortunes`."""

import os
import tempfile
from pathlib import Path

from benchmarks.consortia import FORTUNES
from benchmarks.local_run import cost
from benchmarks.table import Table

TOKENIZER = "distilbert/distilgpt2"
LOAD = f"from quorumsgd.data.text import *; text(Path('text.txt'), {TOKENIZER!r})"
BY_HAND = f"""
import numpy, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({TOKENIZER!r})
with open("text.txt") as text, open("tokens", "wb") as tokens:
    while lines := text.readlines(1 << 20):
        tokens.write(numpy.array(tokenizer("".join(lines), verbose=False).input_ids, numpy.int32))
"""


def main() -> int:
    sayings = "".join(path.read_text(errors="ignore") for path in sorted(FORTUNES.iterdir()) if not path.suffix)
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["XDG_CACHE_HOME"] = Path(scratch), scratch
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        for megabytes in (2, 100):
            (folder / "text.txt").write_text((sayings * (1 + megabytes * 10**6 // len(sayings)))[: megabytes * 10**6])
            figures[megabytes] = [cost(folder, "-c", program) for program in (BY_HAND, LOAD, LOAD)]
    headings = ("the tokenizer alone, CPU seconds", "the first start", "ratio", "a later start")
    table = Table("MB of text", *headings, "peak MB of the first", "of a later one")
    for megabytes, ((plain, _), (first, first_peak), (later, later_peak)) in figures.items():
        seconds = f"{plain:.1f}", f"{first:.1f}", table.against(first / plain, 1.3), f"{later:.1f}"
        table.row(megabytes, *seconds, table.against(first_peak, 1200, digits=0), f"{later_peak:.0f}")
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
