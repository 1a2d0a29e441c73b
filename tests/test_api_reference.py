"""The public API is on its page, and its docstrings describe every parameter."""

import ast

import pytest

import quorumsgd
from docs.api import Definition, public_definitions
from quorumsgd.config.schema import Config

DEFINITIONS = list(public_definitions())


def test_the_page_has_every_public_name_and_integration():
    titles = {definition.title for definition in DEFINITIONS}
    assert {f"quorumsgd.{name}" for name in quorumsgd.__all__} <= titles
    libraries = {title.split(".")[2] for title in titles if title.startswith("quorumsgd.integrations.")}
    assert libraries == set(quorumsgd.integrations.__all__)


@pytest.mark.parametrize("definition", DEFINITIONS, ids=lambda definition: definition.title)
def test_a_public_docstring_describes_each_parameter_and_no_others(definition):
    assert definition.sections[""], "write a docstring"
    described = [name for name, text in definition.described("Args").items() if text]
    assert sorted(described) == sorted(definition.parameters), "describe each parameter under `Args:`"


def test_every_config_key_has_a_description():
    assert [key for key, field in Config.model_fields.items() if not field.description] == []


def test_parameters_of_every_kind_are_found_and_descriptions_may_wrap():
    source = '''
def sample(a, /, b=1, *more, c, **options):
    """Do it.

    Args:
        a: The first,
            note: on two lines.
        b:
    """
'''
    definition = Definition("sample", ast.parse(source).body[0])
    assert sorted(definition.parameters) == ["a", "b", "c", "more", "options"]
    assert definition.described("Args") == {"a": "The first, note: on two lines.", "b": ""}
