"""Requests to one host, through the system's ssh and the user's ssh config."""

import json
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quorumsgd.deploy.remote import MARK
from quorumsgd.errors import InputError, RunError, printable
from quorumsgd.version import __version__

OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")
SILENCE_SECONDS = 600  # a check may have to download the data


class HostError(RunError):
    """A host cannot be reached, or cannot do what it was asked."""


@dataclass(frozen=True)
class SshLine:
    login: str
    python: str
    ssh_config: str | None

    def hostname(self) -> str:
        """Return the name that the ssh config gives this host, which is the one that other hosts can resolve."""
        shown = subprocess.run([*self._ssh(), "-G", "--", self.login], capture_output=True, text=True)
        names = [line.split()[1] for line in shown.stdout.splitlines() if line.startswith("hostname ")]
        if not names:
            raise InputError(f"ssh cannot read its config for {self.login}: {shown.stderr.strip()}")
        return names[0]

    def command(self) -> list[str]:
        python = "~/" + shlex.quote(self.python[2:]) if self.python.startswith("~/") else shlex.quote(self.python)
        options = [part for option in OPTIONS for part in ("-o", option)]
        return [*self._ssh(), "-T", *options, "--", self.login, f"exec {python} -P -m quorumsgd.deploy.remote"]

    def ask(self, **request: Any) -> Iterator[dict[str, Any]]:
        """Yield the host's replies, and raise if they break off."""
        with tempfile.TemporaryFile() as question, tempfile.TemporaryFile() as errors:
            question.write(json.dumps({"version": __version__, **request}).encode())
            question.seek(0)
            with subprocess.Popen(self.command(), stdin=question, stdout=subprocess.PIPE, stderr=errors) as ssh:
                assert ssh.stdout is not None
                watchdog = threading.Timer(SILENCE_SECONDS, ssh.kill)
                watchdog.daemon = True
                watchdog.start()
                try:
                    for line in ssh.stdout:
                        if line.startswith(MARK.encode()) and line.endswith(b"\n"):
                            watchdog.cancel()
                            if (reply := json.loads(line[len(MARK) :])).get("done"):
                                return
                            yield reply
                finally:
                    watchdog.cancel()
                    ssh.kill()
            errors.seek(0)
            last = errors.read().decode(errors="replace").strip().splitlines()[-1:] or ["the connection broke off"]
        missing = any(sign in last[0] for sign in ("No module named", "not found", "No such file"))
        advice = (
            "Install quorumsgd there, and name its Python with --python." if missing else f"Try `ssh {self.login}`."
        )
        raise HostError(f"{printable(last[0]).rstrip('.')}. {advice}")

    def _ssh(self) -> list[str]:
        if shutil.which("ssh") is None:
            raise InputError("deploy ssh needs OpenSSH's client. Install it; Debian calls it openssh-client.")
        return ["ssh"] if self.ssh_config is None else ["ssh", "-F", self.ssh_config]
