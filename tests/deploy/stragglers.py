"""A job in which worker 0 lies, worker 1 starts only once that is banned, and worker 2 never gets ready."""

import json

from tests.commands import alive, events, summary, until
from tests.runs.jobs import undisturbed

JOB = {"workers": 3, "f": 1, "steps": 15, "deadline": 2}
LOSS = """
import sys, time
from pathlib import Path
from torch.nn.functional import cross_entropy as loss

while sys.argv[1:2] == ["worker"] and "--rank=0" not in sys.argv:
    if "--rank=1" in sys.argv and any(Path(__file__).parent.rglob("bans.json")):
        break
    time.sleep(0.2)
"""


def configure(commands):
    (commands.folder / "waiting.py").write_text(LOSS)
    return commands.config(**JOB, attack="reverse", loss=f"{commands.folder}/waiting.py:loss")


def assert_clean_ending(out, supervised):
    """`supervised` is the folder with each process's state."""
    assert summary(out)["model_sha256"] == undisturbed(JOB)
    assert [worker["banned"] for worker in summary(out)["workers"]] == [1, None, None]
    assert not events(out, "joined", 2)
    states = [json.loads((supervised / f"worker-{rank}/state.json").read_text()) for rank in range(3)]
    assert {state["state"] for state in states} <= {"finished", "stopped"} and states[2]["state"] == "stopped"
    assert [state["restarts"] for state in states] == [0, 0, 0]
    until(lambda: not any(alive(state["supervisor"]) for state in states))
