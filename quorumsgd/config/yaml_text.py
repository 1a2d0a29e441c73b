"""YAML as people write it: 1e-3 is a number, 010 is ten, a repeated key is an error, and size is bounded."""

import re
from typing import Any

import yaml

from quorumsgd.errors import InputError, shown

MOST_BYTES = 256 * 1024
MOST_VALUES = 50_000  # with aliases expanded
MOST_DEPTH = 20

_TAG = "tag:yaml.org,2002:"
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(_[0-9]+)*",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_RESOLVERS = [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _PLAIN_SCALARS.items()]


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {None: _RESOLVERS}


class _Dumper(yaml.SafeDumper):
    """Quotes any text that this loader, or a YAML 1.1 loader, would take for something else."""

    yaml_implicit_resolvers = {**yaml.SafeDumper.yaml_implicit_resolvers, None: _RESOLVERS}

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def parse_yaml(text: bytes | str, source: str) -> Any:
    if len(text) > MOST_BYTES:
        raise InputError(f"{source} is larger than {MOST_BYTES // 1024} KiB, so it is no config. Check the path.")
    try:
        _check_size(text, source)
        _check_keys(yaml.compose(text, _Loader), source)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f", line {mark.line + 1}" if mark else ""
        fix = "Use spaces, not tabs." if "\\t" in str(error.problem) else "Mend the YAML there."
        if "\u00a0" in (text if isinstance(text, str) else text.decode(errors="replace")):
            fix = "It holds no-break spaces, as text pasted from a page does. Replace them with plain ones."
        raise InputError(f"{source}{where}: {' '.join(filter(None, [error.context, error.problem]))}. {fix}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source} is not text: {error.reason} at byte {error.position}. Save it as UTF-8.") from None
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError) as error:  # an explicit tag that does not fit its value
        raise InputError(f"{source} holds a value that cannot be read: {shown(str(error))}. Mend it.") from None


def dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def _check_size(text: bytes | str, source: str) -> None:
    """Count the values that the text would expand to, from the parser's events, before anything is built."""
    count = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            anchored[event.anchor] = MOST_VALUES  # while it is open, an alias to it would never end
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = count - start
        elif isinstance(event, yaml.AliasEvent):
            count += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) // 100
            count += anchored[event.anchor]
        if count > MOST_VALUES or len(opened) > MOST_DEPTH:
            raise InputError(
                f"{source} is too large: it expands to over {MOST_VALUES:,} values or nests over {MOST_DEPTH} deep. "
                "Remove the nested aliases or brackets."
            )


def _check_keys(node: yaml.Node | None, source: str, depth: int = 0) -> None:
    if depth > MOST_DEPTH:
        raise InputError(f"{source} nests over {MOST_DEPTH} deep. Remove the nested aliases.")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, source, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise InputError(
                    f"{source}: {shown(name)} is given twice, on lines {lines[name]} and {line}. Keep one."
                )
            lines[name] = line
            _check_keys(value, source, depth + 1)
