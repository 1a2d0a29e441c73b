"""A server's files: it can be stopped before any change to them, and a power cut spoils what it has not synced."""

import os
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from quorumsgd.record import checkpoint, json_lines

CHANGES = [
    *((os, name) for name in ("mkdir", "rename", "replace", "unlink", "rmdir")),
    (json_lines._File, "write"),
    (json_lines._File, "cut_after"),
]


class Disk:
    def __init__(self, scheduler):
        self._scheduler, self._alarms, self._synced = scheduler, [], set()

    def call_before_change(self, skipped, action):
        """Let that many changes pass, and hold the next one up until the action has been taken."""
        self._alarms.append([skipped, action])

    def cut_power(self, folder, chance):
        for path in sorted(folder.glob("*/step-*/*.safetensors")):
            if _identity(path) not in self._synced and chance.random() < 0.5:
                path.write_bytes(b"")

    @contextmanager
    def watching(self):
        with ExitStack() as stack:
            for owner, name in CHANGES:
                stack.enter_context(patch.object(owner, name, self._watched(getattr(owner, name))))
            stack.enter_context(patch.object(checkpoint, "sync", lambda path: self._synced.add(_identity(path))))
            yield

    def _watched(self, change):
        def watched(*arguments, **keywords):
            task = self._scheduler.running()
            if task is None:
                return change(*arguments, **keywords)
            if not task.process.alive:  # after kill -9 nothing is cleaned up
                return None
            self._ring_alarms()
            return change(*arguments, **keywords)

        return watched

    def _ring_alarms(self):
        due = [action for skipped, action in self._alarms if not skipped]
        self._alarms = [[skipped - 1, action] for skipped, action in self._alarms if skipped]
        for action in due:
            self._scheduler.after(0, action)
        if due:
            self._scheduler.sleep(0)


def _identity(path):
    """It stays the same when the file's folder is renamed."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
