"""`agreement.json`: what the sites of a run have agreed on, and the counts that they have claimed."""

import json
from pathlib import Path

from quorumsgd.data.survey.agreement import Agreement
from quorumsgd.errors import check_format, reading
from quorumsgd.system.files import strict_json, write_text

FORMAT = 1
AGREEMENT_FILE = "agreement.json"


def read_agreement(folder: Path) -> Agreement | None:
    path = folder / AGREEMENT_FILE
    if not path.is_file():
        return None
    with reading(path, "Restore it, or remove it, and the sites are asked again."):
        stored = json.loads(path.read_bytes())
        check_format(path, stored.pop("format"), FORMAT)
        return Agreement.model_validate(stored)


def write_agreement(folder: Path, agreement: Agreement | None) -> None:
    if agreement is not None:
        write_text(folder / AGREEMENT_FILE, strict_json({"format": FORMAT, **agreement.model_dump(mode="json")}) + "\n")
