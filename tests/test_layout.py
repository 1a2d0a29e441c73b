"""Rules on who imports whom, which import-linter's layers do not express."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_by(path):
    return re.findall(r"^\s*(?:from|import) ([\w.]+)", path.read_text(), re.MULTILINE)


def test_no_test_module_imports_another():
    files = list(ROOT.glob("tests/**/*.py"))
    assert len(files) > 100
    assert [(path.name, name) for path in files for name in imported_by(path) if ".test_" in name] == []


@pytest.mark.parametrize("name", ["round", "collect", "quorum", "pool"])
def test_the_round_knows_nothing_of_audits_codecs_attacks_or_the_config(name):
    imported = imported_by(ROOT / f"ps/{name}.py")
    assert "quorumsgd.task" in imported
    assert [each for each in imported if re.search("audit|recompute|codecs|ef21|attacks|config", each)] == []
