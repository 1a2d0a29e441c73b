"""What `deploy ssh` runs on a host: `python -m quorumsgd.deploy.remote`, with one JSON request on standard input.

Nothing of the user's passes through the host's shell. Replies are marked, since a login script may print too.
"""

import base64
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from quorumsgd.config.cluster import Peer
from quorumsgd.config.load import load_config
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.deploy import supervisor
from quorumsgd.deploy.keys import file_name, write_private
from quorumsgd.errors import QuorumError, cause
from quorumsgd.launch.environment import ENVIRONMENT
from quorumsgd.record.layout import server_folder
from quorumsgd.version import __version__

MARK = "quorumsgd-reply "


def reply(**content: Any) -> None:
    print(f"\n{MARK}{json.dumps(content)}", flush=True)


class Host:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.root = request, Path(request["folder"]).expanduser().absolute()
        self.peers = [Peer(*peer) for peer in request["peers"]]
        with suppress(OSError):  # relative paths start where the config lay, if this host has that folder too
            os.chdir(request["cwd"])
        sys.path.append(os.getcwd())

    def check(self) -> None:
        from quorumsgd.launch.cluster import open_port
        from quorumsgd.plan.identity import contents
        from quorumsgd.plan.prepare import prepare
        from quorumsgd.plan.survey import Pending, on_server, postponed

        config, plan, survey = load_config(self.request["config"]), None, None
        existing = next(path for path in self.root.parents if path.exists())
        if existing.is_file() or not os.access(existing, os.W_OK):
            reply(problem=f"cannot write to {existing}. Choose another --workdir.")
        try:
            has_server = any(peer.role == "server" for peer in self.peers)
            plan = prepare(config, conduct=on_server if has_server else postponed)
            reply(contents=contents(plan))
        except Pending as pending:
            survey = pending.survey
        except QuorumError as error:
            reply(problem=str(error))
        for peer in self.peers:
            try:
                if supervisor.running_supervisor(self.root / peer.slug):
                    raise QuorumError("it is still running. Stop the job first.")
                if listener := open_port(config, peer):
                    listener.close()
                if plan is not None and peer.role == "worker":
                    plan.shard(peer.rank)
                elif survey is not None and peer.role == "worker":
                    survey.sites.check(survey.shard_of(peer.rank))
            except QuorumError as error:
                reply(problem=f"{peer}: {error}")

    def start(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for peer in self.peers:
            folder = self.root / peer.slug
            (folder / "keys").mkdir(mode=0o700, parents=True, exist_ok=True)
            key = folder / "keys" / file_name(self.request["config"]["transport"], peer)
            for stale in (key, folder / supervisor.STATE):
                stale.unlink(missing_ok=True)
            write_private(key, self.request["keys"][peer.slug])
            (folder / "job.yaml").write_text(dump_yaml(self.request["config"]), encoding="utf-8")
            out = self.root / "out" if peer.role == "server" else folder / "model"
            command = supervisor.node_command(peer, folder / "job.yaml", out)
            with (folder / supervisor.LOG).open("a") as log:
                subprocess.Popen(
                    [sys.executable, "-P", "-m", supervisor.__name__, str(folder), *command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        end = time.monotonic() + 30
        while any(self._state(peer)["state"] == "waiting" for peer in self.peers):
            if time.monotonic() > end:
                raise QuorumError(f"a supervisor did not start. See the logs in {self.root}.")
            time.sleep(0.05)

    def watch(self) -> None:
        """Report until the connection closes, which the next write then notices."""
        offsets = self.request["offsets"]
        while True:
            for index, peer in enumerate(self.peers):
                state = self._state(peer)  # first, so that an ended process's last lines are never missed
                lines, offsets[index] = supervisor.new_log_lines(self.root / peer.slug, offsets[index])
                reply(index=index, state=state, lines=lines, offset=offsets[index])
            if not self.request["follow"]:
                return
            time.sleep(0.5)

    def stop(self) -> None:
        for process in self._supervisors():
            with suppress(psutil.Error):
                process.terminate()
        end = time.monotonic() + supervisor.GRACE_SECONDS + 5
        while time.monotonic() < end and self._supervisors():
            time.sleep(0.05)

    def fetch(self) -> None:
        (peer,) = self.peers
        folder = server_folder(self.root / "out", peer.rank)
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.is_file() and not name.parts[0].startswith("server-"):
                with path.open("rb") as file:
                    reply(file=str(name))
                    while chunk := file.read(1 << 20):
                        reply(chunk=base64.b64encode(chunk).decode())

    def _supervisors(self) -> list[psutil.Process]:
        return list(filter(None, (supervisor.running_supervisor(self.root / peer.slug) for peer in self.peers)))

    def _state(self, peer: Peer) -> dict[str, Any]:
        alive = supervisor.running_supervisor(self.root / peer.slug)
        state = supervisor.read_state(self.root / peer.slug)
        if state["state"] == "running" and not alive and not supervisor.running_supervisor(self.root / peer.slug):
            return state | {"state": "vanished"}
        return state


def main() -> None:
    request = json.load(sys.stdin)
    if request["version"] != __version__:
        reply(problem=f"it has quorumsgd {__version__}, and this host has {request['version']}. Install the same.")
    else:
        os.environ.update(ENVIRONMENT | dict(os.environ))
        try:
            getattr(Host(request), request["action"])()
        except BrokenPipeError:
            return
        except (QuorumError, OSError) as error:
            reply(problem=cause(error))
    reply(done=True)


if __name__ == "__main__":
    main()
