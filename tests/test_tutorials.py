"""Follows each tutorial as a reader would: saves its files, runs its commands, and compares their output with the page.

Commands of `quorumsgd` and `python` fork from a process that has imported torch, which saves seconds each. All others,
`torchrun` among them, run in a shell.
"""

import os
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.commands import Command, Commands, summary

TUTORIALS = Path(__file__).parents[1] / "docs/tutorials"
DECIMAL = r"\d+\.\d+(?:e[+-]\d+)?"
POINTS = 4  # by which an accuracy may differ from the page's; one of the 30 test flowers is 3.3


def run_script(arguments: list[str]) -> None:
    sys.argv[:], sys.path[:0] = arguments, [os.getcwd()]
    runpy.run_path(arguments[0], run_name="__main__")
    sys.exit(0)


def start(commands: Commands, line: str) -> Command:
    program, *arguments = shlex.split(line)
    if program == "quorumsgd":
        return commands.start(*arguments)
    if program == "python":
        return commands.start(program, prelude=partial(run_script, arguments))
    return commands.start(program, prelude=partial(os.execlp, "sh", "sh", "-c", line))


def run_block(commands: Commands, block: str) -> dict[str, Command]:
    """Run the lines of a shell block until all have ended, and return the command of each."""
    started = {}
    for line in block.removesuffix("wait\n").splitlines():
        started[line] = start(commands, line.removesuffix("&"))
        if not line.endswith("&"):
            started[line].wait()
    for command in started.values():
        command.wait()
    return started


def pattern_of(line: str) -> str:
    """`...` stands for any text and a decimal for any number. Each percentage becomes a group."""
    special = {r"\.\.\.": ".*", f"{DECIMAL}%": f"({DECIMAL})%", DECIMAL: r"[\d.e+-]+"}
    pieces = re.split(f"({'|'.join(special)})", line)
    return "".join(
        next((pattern for form, pattern in special.items() if re.fullmatch(form, piece)), re.escape(piece))
        for piece in pieces
    )


def assert_printed(promised: str, output: str) -> None:
    for line in promised.splitlines():
        found = re.search(f"^{pattern_of(line)}$", output, re.MULTILINE)
        assert found, f"the page promises\n{line}\nbut the output is\n{output}"
        percentages = [float(each) for each in re.findall(f"({DECIMAL})%", line)]
        assert [float(each) for each in found.groups()] == pytest.approx(percentages, abs=POINTS), found[0]


def follow(commands: Commands, name: str) -> dict[str, Command]:
    """Do the numbered steps of a tutorial, which come after its installation, and return each command by its line."""
    steps = (TUTORIALS / name).read_text().partition("\n## 1. ")[2]
    steps = steps.replace("127.0.0.1:29500", commands.addresses(1)[0])  # other tests may be using that port
    ran: dict[str, Command] = {}
    latest: dict[str, Command] = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", steps, re.DOTALL | re.MULTILINE):
        if language == "sh":
            latest = run_block(commands, block)
            ran |= latest
        elif language == "text":
            assert_printed(block, "".join(command.output for command in latest.values()))
        else:
            file_name = block.partition("\n")[0].removeprefix("# ")
            (commands.folder / file_name).write_text(block)
    return ran


def failures(ran: dict[str, Command]) -> dict[str, int]:
    return {line: command.wait() for line, command in ran.items() if command.wait() != 0}


def test_first_run_breaks_the_average_undoes_the_attack_and_predicts(commands, tmp_path):
    ran = follow(commands, "first-run.md")
    assert failures(ran) == {"quorumsgd run job.yaml --set attack=reverse --set rule=average --out runs/average": 3}
    assert summary(tmp_path / "runs/defended")["model_sha256"] == summary(tmp_path / "runs/clean")["model_sha256"]
    predictions = ran["quorumsgd predict runs/plants new.csv"].output.splitlines()[1:]
    assert [line.partition(",")[0] for line in predictions] == ["setosa", "versicolor", "virginica"]


def test_your_own_loop_delivers_the_guarded_model_despite_a_faulty_site(commands, tmp_path):
    assert failures(follow(commands, "your-own-loop.md")) == {}
    assert summary(tmp_path / "run")["chosen"] == "guarded"


def test_protect_ddp_names_the_faulty_rank_and_changes_nothing_without_one(commands, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as `activate` does
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (torchrun,) = follow(commands, "protect-ddp.md").values()
    plain, protected = re.findall(r"^no fault, .*: accuracy (.*)$", torchrun.succeeds().output, re.MULTILINE)
    assert plain == protected
