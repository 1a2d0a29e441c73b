"""Writes the reference pages from the code: `make docs`. A test fails when they are out of date."""

import os
import re
from pathlib import Path
from typing import Any

from docs.api import api_reference
from quorumsgd.aggregators.chain import Chain
from quorumsgd.cli.listing import describe, options_text
from quorumsgd.config.load import config_data
from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.plan import requirements
from quorumsgd.plan.attacks import choose_attack
from quorumsgd.plan.requirements import Part, conflicts
from quorumsgd.registry import CODECS, METHODS, REGISTRIES
from quorumsgd.traits import Trait

DOCS = Path(__file__).parent
REFERENCE = DOCS / "reference"
MARKER = "<!-- `make docs` writes everything below this line. -->"
IN_THE_CONFIG_REFERENCE = (
    *("models", "datasets", "splits", "losses", "schedules"),
    *("metrics", "callbacks", "methods", "codecs", "server-attacks"),
)
KEY_GROUPS = {  # the heading of each group of config keys, by its first key in the schema
    "format": "Format, seed and length",
    "workers": "Workers, defence and attack",
    "method": "Model, data and optimizer",
    "device": "Hardware",
    "transport": "Communication",
    "deadline": "Waiting for workers",
    "eval_every": "Evaluation and records",
    "shards": "Several server processes",
    "cluster": "Several machines",
}
METHOD_VARIANTS = (("local_sgd", {"fraction": 0.5}), ("sampa", {"pairs": True}))  # options that change what combines
MOST_NAMES = 6  # in the label of one row

Choices = dict[str, list[Part]]  # by their labels in a table


def pages() -> dict[Path, str]:
    """Return each page, with its own introduction and a fresh reference."""
    references = {
        "api.md": api_reference(),
        "catalogue.md": _catalogue(),
        "combining.md": _combining(),
        "config.md": _config_reference(),
    }
    return {
        REFERENCE / name: f"{(REFERENCE / name).read_text().partition(MARKER)[0]}{MARKER}\n\n{_with_paths(text)}\n"
        for name, text in references.items()
    }


def _with_paths(text: str) -> str:
    """The code names a page without its folder."""
    paths = {page.name: os.path.relpath(page, REFERENCE) for page in DOCS.rglob("*.md")}
    return re.sub(r"(?<=\]\()[\w-]+\.md", lambda name: paths[name[0]], text)


def _config_reference() -> str:
    sections = ["## Keys"]
    for heading, rows in _keys_by_group().items():
        sections += [f"### {heading}", _table(["key", "default", "meaning"], rows)]
    for kind in IN_THE_CONFIG_REFERENCE:
        entries = _built_in(kind)
        zoo = [entry for entry in entries if entry["summary"].startswith("Torchvision's")]
        rows = [[_names(entry), _options(entry), entry["summary"]] for entry in entries if entry not in zoo]
        if zoo:
            rows.append(["`resnet50`, `vgg16`, ...", _options(zoo[0]), "Any classifier of torchvision, by its name."])
        sections += [
            f"## {kind.replace('-', ' ').capitalize()}",
            _table(["name", "options and their defaults", "what it is"], rows),
        ]
    return "\n\n".join(sections)


def _keys_by_group() -> dict[str, list[list[str]]]:
    defaults, heading = config_data(Config()), ""
    groups: dict[str, list[list[str]]] = {}
    for key, field in Config.model_fields.items():
        heading = KEY_GROUPS.get(key, heading)
        groups.setdefault(heading, []).append([f"`{key}`", _shown(defaults[key]), field.description])
    return groups


def _catalogue() -> str:
    sections = []
    groups = [("rules", "rule", "Rules"), ("rules", "pre-aggregator", "Pre-aggregators")]
    groups += [("attacks", kind, f"{kind.capitalize()} attacks") for kind in ("gradient", "data", "wire")]
    for registry, kind, title in groups:
        sections.append(f"## {title}")
        for entry in (entry for entry in _built_in(registry) if entry["kind"] == kind):
            doc = REGISTRIES[registry].find(entry["name"], registry).doc
            facts = {"Options": _options(entry), "Fewest updates": entry.get("bound")}
            description, stated = _split_off_facts(doc)
            facts |= stated
            sections += [f"### {_names(entry)}", description]
            sections.append("\n".join(f"- {label}: {fact}" for label, fact in facts.items() if fact))
    return "\n\n".join(filter(None, sections))


def _split_off_facts(doc: str) -> tuple[str, dict[str, str]]:
    """Split a docstring into its description and its closing `Cost:` and `Source:`, each of which may wrap."""
    description, *rest = re.split(r"^(Cost|Source): ", doc, flags=re.MULTILINE)
    labels, texts = rest[::2], rest[1::2]
    return description.strip(), {label: " ".join(text.split()) for label, text in zip(labels, texts, strict=True)}


def _combining() -> str:
    methods, others = _method_choices(), _other_choices()
    by_method = [
        [label, *("**no**" if _conflict(parts, method) else "yes" for method in methods.values())]
        for label, parts in others.items()
    ]
    excluded = {
        label: [other for other in others if _conflict(parts, others[other])] for label, parts in others.items()
    }
    by_pair = [[label, "; ".join(labels)] for label, labels in excluded.items() if labels]
    sections = [
        "## With each method",
        "Find a setting on the left, and your training method at the top. The method `own_loop` has\n"
        "[a list of its own](own-loop.md#the-job).",
        _table(["setting", *methods], by_method),
        "The line for `audit: 1` is about audits that you ask for. If you leave `audit` at its default and the job\n"
        "cannot be audited, the job is not refused. It runs a rule without audits.",
        "## With each other",
        "These settings exclude each other, whatever the method. You can combine any pair that is not listed.",
        _table(["this setting", "cannot be combined with"], by_pair),
        "## Why",
        "Each line names something that one part of a job may need. No part in the second column can be combined with\n"
        "a part in the third. The text after a colon gives the reason.",
        _table(["requirement", "parts that need it", "parts that rule it out"], _reasons(methods | others)),
    ]
    return "\n\n".join(sections)


def _conflict(one: list[Part], other: list[Part]) -> bool:
    """Two values of one key never meet."""
    return any(conflict.needing.key != conflict.lacking.key for conflict in conflicts(one + other))


def _method_choices() -> Choices:
    plain = [(entry["name"], {}) for entry in _built_in("methods") if entry["name"] != "own_loop"]
    choices = {}
    for name, options in sorted([*plain, *METHOD_VARIANTS], key=lambda each: (each[0] != "sgd", each[0])):
        label = " with ".join([f"`{name}`", *(_assigned(*option) for option in options.items())])
        method = METHODS.find(name, "method").call(options)
        choices[label] = requirements.method_parts(name, method, Config().workers)
    return choices


def _other_choices() -> Choices:
    choices = {
        _assigned(key, example): [Part(key, str(example), traits, "")]
        for key, _, example, traits in requirements.SETTINGS
    }
    choices["private data"] = requirements.data_parts("", is_on_server=False, is_stream=False)
    choices["streamed data"] = requirements.data_parts("", is_on_server=False, is_stream=True)
    codecs = {name: CODECS.find(name, "compress").call({}) for name in _names_of("codecs")}
    chains = {name: Chain.build([Plugin(name)], 1) for name in _names_of("rules", "rule")}
    attacks = {name: choose_attack(Config(attack=name), 0).attack for name in _names_of("attacks")}
    choices |= _grouped("compress", {name: requirements.codec_parts(name, each) for name, each in codecs.items()})
    choices |= _grouped("rule", {name: requirements.rule_parts(each) for name, each in chains.items()})
    choices |= _grouped("attack", {name: requirements.attack_parts(name, each) for name, each in attacks.items()})
    return choices


def _grouped(key: str, parts_by_name: Choices) -> Choices:
    """Give plug-ins with equal traits one row, and those that combine with everything none."""
    groups: dict[str, list[str]] = {}
    for name, parts in parts_by_name.items():
        if any(part.traits.needs or part.traits.lacks for part in parts):
            groups.setdefault(repr([part.traits for part in parts]), []).append(name)
    choices = {}
    for first, *rest in groups.values():
        others = "".join(f", `{name}`" for name in rest) if len(rest) < MOST_NAMES else " and the other robust rules"
        choices[_assigned(key, first) + others] = parts_by_name[first]
    return choices


def _reasons(choices: Choices) -> list[list[str]]:
    rows = []
    for trait in Trait:
        needing, lacking = (_with_reasons(choices, trait, side) for side in ("needs", "lacks"))
        if needing and lacking:
            rows.append([trait.value, needing, lacking])
    return rows


def _with_reasons(choices: Choices, trait: Trait, side: str) -> str:
    """List the choices that need the trait, or lack it. Those with the same reason share it."""
    labels: dict[str, list[str]] = {}
    for label, parts in choices.items():
        for part in parts:
            reasons = getattr(part.traits, side)
            if trait in reasons:
                labels.setdefault(reasons[trait], []).append(label)
    return "<br>".join(", ".join(names) + (f": {reason}" if reason else "") for reason, names in labels.items())


def _assigned(key: str, value: Any) -> str:
    return f"`{key}: {_shown(value).strip('`')}`"


def _names_of(registry: str, kind: str | None = None) -> list[str]:
    return [entry["name"] for entry in _built_in(registry) if kind in (None, entry.get("kind"))]


def _built_in(kind: str) -> list[dict[str, Any]]:
    return [entry for entry in describe(kind) if REGISTRIES[kind].find(entry["name"], kind).built_in]


def _names(entry: dict[str, Any]) -> str:
    aliases = ", ".join(f"`{alias}`" for alias in entry["aliases"])
    return f"`{entry['name']}`" + (f" (also {aliases})" if aliases else "")


def _options(entry: dict[str, Any]) -> str:
    return ", ".join(f"`{option}`" for option in options_text(entry))


def _shown(value: Any) -> str:
    return "unset" if value in (None, []) else f"`{dump_yaml([value]).strip()[1:-1]}`"


def _table(headings: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
