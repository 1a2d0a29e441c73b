"""How children are started, tied to their parent and ended."""

import multiprocessing
import os
import signal
import sys
from functools import partial

import pytest

from quorumsgd.errors import InputError
from quorumsgd.system.processes import Child, end, fork, how_it_ended, ignore_signals, in_child, spawn
from tests.commands import alive, until


def refuse():
    raise InputError("f is 9. Lower it.")


def test_a_child_s_error_reaches_its_parent_with_its_kind_and_status():
    child = Child(refuse)
    assert child.wait() == 2
    error = child.last_words()
    assert (type(error), str(error)) == (InputError, "f is 9. Lower it.")
    with pytest.raises(InputError, match="f is 9"):
        in_child(refuse, "refuses")


@pytest.mark.parametrize(
    ("main", "ending"),
    [
        (lambda: None, "exited with status 0"),
        (partial(os._exit, 7), "exited with status 7"),
        (partial(signal.raise_signal, signal.SIGKILL), "was killed by SIGKILL"),
        (partial(signal.raise_signal, 40), "was killed by signal 40"),
    ],
)
def test_a_child_that_raises_nothing_has_no_last_words(main, ending):
    child = Child(main)
    assert (how_it_ended(child.wait()), child.last_words()) == (ending, None)


def test_only_a_child_that_outlasts_its_grace_period_is_killed(tmp_path):
    def stubborn():
        ignore_signals(signal.SIGTERM)
        (tmp_path / "ready").touch()
        signal.pause()

    child = Child(stubborn)
    until((tmp_path / "ready").exists)
    end([child], 0.1)
    willing = spawn(["sleep", "600"], sys.__stderr__)
    end([willing], 600)
    assert (child.wait(), willing.wait()) == (-signal.SIGKILL, -signal.SIGTERM)


def test_every_kind_of_child_dies_with_its_parent():
    reader, writer = multiprocessing.Pipe(duplex=False)

    def parent():
        writer.send([Child(signal.pause).pid, fork(signal.pause), spawn(["sleep", "600"], sys.__stderr__).pid])
        signal.pause()

    child = Child(parent)
    pids = reader.recv()
    assert all(map(alive, pids))
    end([child])
    until(lambda: not any(map(alive, pids)))


def test_in_child_works_in_a_worker_of_the_user_s_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(in_child, (partial(pow, 2, 5), "computes")) == 32
