"""`quorumsgd list`: a registry as data, and as a table."""

import json
from argparse import Namespace
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.registry import REGISTRIES, Entry


def describe(kind: str) -> list[dict[str, Any]]:
    return [_described(entry) for entry in REGISTRIES[kind].entries()]


def options_text(entry: dict[str, Any]) -> list[str]:
    defaults = [
        dump_yaml({name: value}).strip().removeprefix("{").removesuffix("}") for name, value in entry["options"].items()
    ]
    return [f"{name} (required)" for name in entry["required"]] + defaults


def list_command(arguments: Namespace) -> None:
    entries = describe(arguments.kind)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    has_bound = any("bound" in entry for entry in entries)
    table = Table("name", *["least n"] * has_bound, "options", "what it is", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for entry in entries:
        cells = [entry["name"], *[entry.get("bound", "")] * has_bound, "\n".join(options_text(entry)), entry["summary"]]
        table.add_row(*map(Text, cells))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _described(entry: Entry) -> dict[str, Any]:
    described = {
        "name": entry.name,
        "aliases": list(entry.aliases),
        "summary": entry.summary,
        "options": entry.spelled_out({}),
        "required": [name for name, option in entry.options.items() if option.required and name not in entry.offered],
    }
    traits = {trait: str(getattr(entry.factory, trait)) for trait in ("kind", "bound") if hasattr(entry.factory, trait)}
    return described | traits
