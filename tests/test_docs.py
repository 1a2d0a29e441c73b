import re
from pathlib import Path

import pytest
import yaml

from docs.generate import pages
from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.data.idx import FASHION
from quorumsgd.plan.prepare import check_built_in, prepare

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_reference_pages_match_the_code():
    for path, text in pages().items():
        assert path.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_examples_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text)]
    files = [ROOT / name for name in re.findall(r"\b(?:examples|tests)/[\w/.-]*\w", text)]
    files += [ROOT / f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.([a-z_]+)", text)]
    assert [path for path in links + files if not path.exists()] == []


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/methods/*.yaml")]), ids=lambda path: path.name
)
def test_each_example_passes_the_check(path):
    config = load_config(path)
    check_built_in(config)
    if config.data.name.endswith("digits") or config.data.name == "fashion_mnist" and FASHION.installed.is_dir():
        config = prepare(config).config  # any other data would be downloaded
    assert config.f > 0 and config.attack.name != "none"


def test_the_recipe_runs_as_it_is_printed():
    (recipe, *_) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/training.md").read_text(), re.DOTALL)
    summary = run(yaml.safe_load(recipe) | {"transport": "inprocess"})
    assert summary["best"]["value"] >= summary["validation_f1"] > 0.9


def test_the_cross_device_jobs_pass_the_check_as_they_are_printed():
    drawn, private = map(
        yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/cross-device.md").read_text(), re.DOTALL)
    )
    assert prepare(load_config(drawn)).config.round_f == 4
    assert prepare(load_config(private | {"data": "digits"})).chain.name == "average"
