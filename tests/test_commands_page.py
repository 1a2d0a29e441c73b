"""docs/reference/commands.md is written by hand, so it is held against the command line's grammar."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from quorumsgd.cli.arguments import build_parser

PAGE = (Path(__file__).parents[1] / "docs/reference/commands.md").read_text()
SECTIONS = dict(re.findall(r"^### `([a-z ]+)`\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))


def commands_of(parser: argparse.ArgumentParser) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog.removeprefix("quorumsgd "), command
                yield from commands_of(command)


def test_each_command_has_a_section():
    assert SECTIONS.keys() == dict(commands_of(build_parser())).keys()


def test_each_section_names_all_options_and_choices_of_its_command():
    missing = []
    for name, command in commands_of(build_parser()):
        words = set(re.findall(r"[\w-]+|(?<=`)[.,](?=`)", SECTIONS[name]))
        for action in command._actions:
            if not isinstance(action, argparse._HelpAction | argparse._SubParsersAction):
                expected = [*action.option_strings, *(action.choices or ())]
                missing += [(name, word) for word in expected if word not in words]
    assert missing == []
