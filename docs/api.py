"""The Python API as Markdown. It reads the sources, since importing the integrations would take their libraries."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import quorumsgd

# The page's sections. A name with a dot is defined in that module, and any other is one of `quorumsgd.__all__`.
CONTENTS = {
    "Run a job": ["run", "join", "Config", "Callback"],
    "Use a trained model": ["load", "inference.trained_model.TrainedModel"],
    "Protect a DDP or FSDP job": ["protect", "ddp_hook", "ddp.guard.Guard"],
    "Combine updates yourself": ["aggregate", "aggregators.api.Report", "Aggregator"],
    "Add a rule or an attack": ["register_rule", "register_preaggregator", "register_attack"],
    "Integrations": [
        "integrations.transformers.Protect",
        "integrations.lightning.Protect",
        "integrations.flower.strategy.RobustStrategy",
    ],
    "Errors": ["QuorumError"],
}
# Members without an underscore that only this package or another library calls.
INTERNAL = re.compile(
    r"Config\..*|TrainedModel\.(forward|batches)|Protect\..*|RobustStrategy\.(summary|configure_.*|aggregate_.*)"
)
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
WIDEST_SIGNATURE = 88


@dataclass(frozen=True)
class Definition:
    """A public function, class, method or property."""

    title: str
    node: ast.FunctionDef | ast.ClassDef
    is_only_returned: bool = False  # a class that users get from a function, and never build

    @cached_property
    def sections(self) -> dict[str, str]:
        """The parts of the docstring by their headings. The text before the first heading is under ""."""
        opening, *rest = SECTION.split(ast.get_docstring(self.node) or "")
        return {"": opening.strip()} | {
            heading: textwrap.dedent(text).strip() for heading, text in zip(rest[::2], rest[1::2], strict=True)
        }

    def described(self, heading: str) -> dict[str, str]:
        """Return the `name: description` entries of one section."""
        entries = re.findall(r"^(\w+):(.*(?:\n .*)*)", self.sections.get(heading, ""), re.MULTILINE)
        return {name: " ".join(text.split()) for name, text in entries}

    @property
    def arguments(self) -> ast.arguments | None:
        """What a caller may pass, or None if users do not call it."""
        if isinstance(self.node, ast.FunctionDef):
            is_property = any(ast.unparse(each).endswith("property") for each in self.node.decorator_list)
            return None if is_property else self.node.args
        constructor = _definitions_in(self.node).get("__init__")
        return constructor.args if constructor and not self.is_only_returned else None

    @property
    def parameters(self) -> list[str]:
        nodes = ast.walk(self.arguments) if self.arguments else ()
        return [node.arg for node in nodes if isinstance(node, ast.arg) and node.arg != "self"]

    @property
    def members(self) -> list["Definition"]:
        titled = {f"{self.node.name}.{name}": node for name, node in _definitions_in(self.node).items()}
        return [
            Definition(title, node)
            for title, node in titled.items()
            if (node.name == "__call__" or not node.name.startswith("_")) and not INTERNAL.fullmatch(title)
        ]


def public_definitions() -> Iterator[Definition]:
    for names in CONTENTS.values():
        for definition in map(_find, names):
            yield definition
            yield from definition.members


def api_reference() -> str:
    blocks = []
    for heading, names in CONTENTS.items():
        blocks.append(f"## {heading}")
        for definition in map(_find, names):
            blocks += _markdown(definition, "###")
            for member in definition.members:
                blocks += _markdown(member, "####")
    return "\n\n".join(blocks)


def _find(listed: str) -> Definition:
    module, _, name = listed.rpartition(".")
    path = Path(quorumsgd.__file__).parent / f"{(module or quorumsgd._HOMES[name]).replace('.', '/')}.py"
    node = _definitions_in(ast.parse(path.read_text()))[name]
    if module.startswith("integrations."):
        library = module.split(".")[1]
        return Definition(f"quorumsgd.integrations.{library}.{name}", node)
    return Definition(name, node, is_only_returned=True) if module else Definition(f"quorumsgd.{name}", node)


def _definitions_in(parent: ast.Module | ast.ClassDef | ast.FunctionDef) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    """Of a function with overloads, this keeps the last definition, which is the real one."""
    return {node.name: node for node in parent.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _markdown(definition: Definition, level: str) -> list[str]:
    sections = definition.sections
    blocks = [f"{level} `{definition.title.removeprefix('quorumsgd.').removeprefix('integrations.')}`"]
    if definition.arguments:
        blocks.append(_code(_signature(definition.title, definition.arguments)))
    blocks.append(sections[""])
    for heading, label in (("Args", "Parameters"), ("Attributes", "Attributes")):
        blocks += _labelled_list(label, definition.described(heading))
    if "Returns" in sections:
        blocks.append(f"**Returns:** {sections['Returns']}")
    blocks += _labelled_list("Raises", definition.described("Raises"))
    if "Example" in sections:
        blocks += ["**Example**", _code(sections["Example"])]
    return blocks


def _signature(title: str, arguments: ast.arguments) -> str:
    """Leave out the annotations. Most are `Any`, and the descriptions say what each parameter takes."""
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parts = [_with_default(*each) for each in zip(positional, defaults, strict=True) if each[0].arg != "self"]
    if arguments.vararg or arguments.kwonlyargs:
        parts.append(f"*{arguments.vararg.arg if arguments.vararg else ''}")
    parts += map(_with_default, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parts.append(f"**{arguments.kwarg.arg}")
    line = f"{title}({', '.join(parts)})"
    if len(line) <= WIDEST_SIGNATURE:
        return line
    return "\n".join([f"{title}(", *(f"    {part}," for part in parts), ")"])


def _with_default(parameter: ast.arg, default: ast.expr | None) -> str:
    return parameter.arg if default is None else f"{parameter.arg}={ast.unparse(default)}".replace("'", '"')


def _labelled_list(label: str, entries: dict[str, str]) -> list[str]:
    lines = [f"- `{name}`: {text}" for name, text in entries.items()]
    return [f"**{label}**", "\n".join(lines)] if entries else []


def _code(text: str) -> str:
    return f"```python\n{text}\n```"
