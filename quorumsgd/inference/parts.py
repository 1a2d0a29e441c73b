"""What the readers of new samples share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from quorumsgd.data.table_values import Flags
from quorumsgd.system.text_files import Encoding

MissingCells = Literal["refuse", "skip", "mean"]


@dataclass(frozen=True)
class Reading:
    """The user's choices. None stands for what held in training."""

    missing: MissingCells | None = None
    decimal: str | None = None
    keep: Sequence[str] = ()  # columns to copy to the output
    encoding: str | None = None

    def encoding_after(self, training: Mapping[str, Any]) -> Encoding:
        """The training's encoding is only one to try, since a new file may well be in UTF-8."""
        known: Encoding = training.get("encoding")
        return self.encoding or ([known] if isinstance(known, str) else known)


@dataclass(frozen=True)
class Part:
    """A batch of new samples, as the model takes it."""

    inputs: Any
    size: int
    beside: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # columns that identify the samples
    is_skipped: Flags | None = None
    word_places: Sequence[Sequence[int]] = ()  # of each word's first token, in texts to be tagged


def as_path(source: Any) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
