"""A job on hosts that are reached by ssh. Each process has a supervisor there, so no connection has to last."""

import base64
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import Config
from quorumsgd.deploy.hosts import Seat, with_ports
from quorumsgd.deploy.job import Job, Report, check_folder, new_record, read_record, record_path
from quorumsgd.deploy.keys import new_key_texts
from quorumsgd.deploy.ssh_line import HostError, SshLine
from quorumsgd.errors import InputError, RunError, printable
from quorumsgd.record.layout import SUMMARY, server_folder

log = logging.getLogger("quorumsgd")

MOST_AT_ONCE = 32


class SshJob(Job):
    @classmethod
    def plan(
        cls,
        config: Config,
        seats: dict[Peer, Seat],
        out: Path,
        resume: bool,
        *,
        python: str,
        workdir: str,
        ssh_config: Path | None,
    ) -> Self:
        check_folder(out, resume)
        ssh_file = None if ssh_config is None else str(ssh_config.absolute())
        logins = {peer.slug: seat.login for peer, seat in seats.items()}
        names = {login: SshLine(login, python, ssh_file).hostname() for login in set(logins.values())}
        addresses = with_ports([(names[seat.login], seat.port) for seat in seats.values()])
        cluster = {"servers": addresses[: config.server_processes], "workers": addresses[config.server_processes :]}
        record: dict[str, Any] = new_record("ssh", config, python, cluster) | {
            "logins": logins,
            "folder": f"{workdir}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}",
            "ssh_config": ssh_file,
        }
        if resume and record_path(out).exists():
            before = read_record(out)
            if before.get("logins", {}).get("server-0") != logins["server-0"]:
                raise InputError(f"the checkpoints of {out} are on the host that ran its server. List that one again.")
            record["folder"] = before["folder"]
        return cls(out, record)

    def describe(self) -> str:
        cluster = self.record["config"]["cluster"]
        addresses = cluster["servers"] + cluster["workers"]
        lines = [f"{peer}: ssh {self.place(peer)}, at {at}" for peer, at in zip(self.peers, addresses, strict=True)]
        return "\n".join([*lines, f"with {self.record['python']}, in {self.record['folder']}"])

    def place(self, peer: Peer) -> str:
        return str(self.record["logins"][peer.slug])

    def start(self) -> None:
        self._check()
        self.save()
        try:
            if problems := _problems(self._ask_hosts(self.peers, "start", new_key_texts(self.key_options))):
                raise RunError(f"the job could not start:\n{problems}")
        except BaseException:
            self._ask_hosts(self.peers, "stop")
            raise

    def reports(self, follow: bool) -> Iterator[Report | None]:
        queue: SimpleQueue[Report | None] = SimpleQueue()
        groups, leaving = self._by_host(self.peers), threading.Event()
        for peers in groups.values():
            threading.Thread(target=self._watch, args=(peers, follow, queue, leaving), daemon=True).start()
        try:
            unfinished = len(groups)
            while unfinished:
                try:
                    report = queue.get(timeout=1)
                    unfinished -= report is None
                except Empty:
                    report = None
                yield report
        finally:
            leaving.set()

    def stop(self) -> None:
        for group in (self.leaders, self.peers[len(self.leaders) :]):
            if problems := _problems(self._ask_hosts(group, "stop")):
                log.warning(
                    f"some hosts could not be told to stop. Their processes end once they are alone:\n{problems}"
                )
        for peer in self.servers:
            try:
                self._fetch(peer)
            except (HostError, OSError) as error:
                problem = f"the folder of {peer} stays on {self.place(peer)}: {error}\n`deploy stop` tries again."
                if len(self.leaders) == 1:
                    raise RunError(problem) from None
                log.warning(problem)

    def _check(self) -> None:
        replies = self._ask_hosts(self.peers, "check")
        found = [(login, reply["contents"]) for login, some in replies.items() for reply in some if "contents" in reply]
        for login, contents in found[1:]:
            first, expected = found[0]
            replies[login] += [
                {"problem": f"its {key} is {contents.get(key)}, but {value} on {first}. Copy the same files to both."}
                for key, value in expected.items()
                if contents.get(key) != value
            ]
        if problems := _problems(replies):
            raise InputError(f"nothing was started, since not every host is ready:\n{problems}")

    def _watch(
        self, peers: list[Peer], follow: bool, queue: SimpleQueue[Report | None], leaving: threading.Event
    ) -> None:
        offsets, reachable = [0] * len(peers), True
        while not leaving.is_set():
            try:
                for reply in self._ask(peers, "watch", offsets=offsets, follow=follow):
                    if "problem" in reply:
                        raise HostError(reply["problem"])
                    if leaving.is_set():
                        break
                    offsets[reply["index"]], reachable = reply["offset"], True
                    queue.put(Report(peers[reply["index"]], reply["state"], reply["lines"]))
            except HostError as error:
                if reachable:
                    line = f"out of reach, and may still be running: {error}"
                    for peer in peers:
                        queue.put(Report(peer, {"state": "unreachable"}, [line]))
                reachable = False
            if not follow or leaving.wait(1):
                break
        queue.put(None)

    def _fetch(self, peer: Peer) -> None:
        """Fetch aside first, so that a broken connection leaves what is here as it was."""
        draft, target = self.out / "deploy" / f"{peer.slug}.partial", server_folder(self.out, peer.rank)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        path = draft
        for reply in self._ask([peer], "fetch"):
            if "file" in reply:
                path = (draft / reply["file"]).resolve()
                if not path.is_relative_to(draft.resolve()) or path.is_relative_to(draft.resolve() / "deploy"):
                    raise HostError(f"it sent a file for another folder: {printable(reply['file'])}")
                path.parent.mkdir(parents=True, exist_ok=True)
            elif "problem" in reply:
                raise HostError(printable(reply["problem"]))
            with path.open("ab") as file:
                file.write(base64.b64decode(reply.get("chunk", "")))
        target.mkdir(exist_ok=True)
        if any(draft.iterdir()):
            (target / SUMMARY).unlink(missing_ok=True)  # it is of a shorter run, if that has been extended
        for fetched in sorted(draft.iterdir()):
            with suppress(NotADirectoryError, FileNotFoundError):
                shutil.rmtree(target / fetched.name)
            fetched.replace(target / fetched.name)
        draft.rmdir()

    def _ask(self, peers: list[Peer], action: str, **details: Any) -> Iterator[dict[str, Any]]:
        line = SshLine(self.place(peers[0]), self.record["python"], self.record["ssh_config"])
        job = {key: self.record[key] for key in ("folder", "cwd", "config")}
        return line.ask(action=action, peers=peers, **job, **details)

    def _by_host(self, peers: list[Peer]) -> dict[str, list[Peer]]:
        groups: dict[str, list[Peer]] = {}
        for peer in peers:
            groups.setdefault(self.place(peer), []).append(peer)
        return groups

    def _ask_hosts(
        self, peers: list[Peer], action: str, keys: Mapping[Peer, str] | None = None
    ) -> dict[str, list[dict[str, Any]]]:
        """Return the replies of each host. A host gets only the keys of its own processes."""

        def attempt(some: list[Peer]) -> list[dict[str, Any]]:
            own_keys = {peer.slug: keys[peer] for peer in some} if keys else {}
            try:
                return list(self._ask(some, action, keys=own_keys))
            except HostError as error:
                return [{"problem": str(error)}]

        groups = self._by_host(peers)
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            return dict(zip(groups, pool.map(attempt, groups.values()), strict=True))


def _problems(replies: dict[str, list[dict[str, Any]]]) -> str:
    problems = [(login, reply["problem"]) for login, some in replies.items() for reply in some if "problem" in reply]
    return "\n".join(f"  {login}: {printable(' '.join(problem.split()), 1000)}" for login, problem in problems)
