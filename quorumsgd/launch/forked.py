"""A whole job on this host, as real processes on loopback.

They are forked from this process, which has imported torch and loaded the data, so they start at once and share both.
"""

import logging
import signal
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

from quorumsgd.config.cluster import Address, Peer, all_peers
from quorumsgd.config.schema import A_WEEK
from quorumsgd.errors import InputError, QuorumError, Restartable, RunError, cause
from quorumsgd.launch.endpoint import Endpoint, has_port, is_further_shard, peers_of
from quorumsgd.launch.over_rpc import new_fork_server
from quorumsgd.launch.process import serve_as_server, serve_as_shard, serve_as_worker
from quorumsgd.launch.restarts import MOST_RESTARTS, LocalLauncher
from quorumsgd.plan.identity import identity
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.same_job import check_same_job
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.folder import PROCESSES, read_starts
from quorumsgd.record.resume import Start
from quorumsgd.system.files import strict_json, write_text
from quorumsgd.system.processes import Child, end, how_it_ended, ignore_signals, share_objects_with_children
from quorumsgd.transport import sockets
from quorumsgd.transport.base import MASTER, StopRequest
from quorumsgd.transport.certificates import Certificate
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.keys import new_keyrings

log = logging.getLogger("quorumsgd")


def run_processes(plan: Plan, starts: dict[int, Start], stop: StopRequest, display: Callback) -> int:
    """Run the job, and return the rank of the first honest server that finished."""
    with closing(_Processes(plan, starts, stop, display)) as processes:
        processes.start_all()
        if plan.config.shards == 1:
            return _supervise(plan, processes, stop)
        _supervise_shards(processes, stop)
        return 0


class _Processes:
    def __init__(self, plan: Plan, starts: dict[int, Start], stop: StopRequest, display: Callback) -> None:
        self._plan, self._starts, self._stop, self._display = plan, starts, stop, display
        self._credentials, self._listing = _throw_away_credentials(plan), starts[0].folder / PROCESSES
        # An attacker on the wire dies on purpose, and is meant to stay dead.
        on_the_wire = {rank for campaign in plan.campaigns if campaign.attack.kind == "wire" for rank in campaign.ranks}
        self._launcher = LocalLauncher(plan.config.workers, staying_dead=on_the_wire)
        self._ports: dict[Peer, socket.socket] = {}
        self._addresses: dict[Peer, Address] = {}
        self._children: dict[Peer, Child] = {}
        self._shard_restarts: Counter[Peer] = Counter()

    def of_role(self, role: str) -> dict[Peer, Child]:
        return {peer: child for peer, child in self._children.items() if peer.role == role}

    def start_all(self) -> None:
        # The ports are bound here and handed down, so that no other run can take one in between.
        config = self._plan.config
        bind = sockets.reserve if config.transport == "grpc" else sockets.listen_at
        listeners = [peer for peer in self._credentials if has_port(peer.role, config)]
        self._ports = {peer: bind("127.0.0.1", 0) for peer in listeners}
        self._addresses = {peer: Address(*port.getsockname()) for peer, port in self._ports.items()}
        share_objects_with_children()
        for peer in self._credentials:
            self._start(peer)
        self._write_listing()

    def restart_dead_workers(self) -> None:
        for peer, child in self.of_role("worker").items():
            status = child.poll()
            if status is None or self._stop.requested:
                continue
            del self._children[peer]
            if status not in (0, InputError.exit_status) and self._launcher.may_restart(peer.rank):
                self._restart(peer, status)
            else:
                self._give_up_on(peer)

    def restart_killed_shards(self) -> None:
        """Raise if one of the others has died for good. The first says for itself why it has ended."""
        for peer, child in self.of_role("server").items():
            status = child.poll()
            if not status or self._stop.requested:
                continue
            if (status > 0 and status != Restartable.exit_status) or self._shard_restarts[peer] == MOST_RESTARTS:
                if peer.rank:
                    raise _error_of(peer, child) or RunError(f"{peer} has ended.")
                continue
            self._shard_restarts[peer] += 1
            times = f"{self._shard_restarts[peer]} of at most {MOST_RESTARTS} times"
            log.warning(f"shard {peer.rank} {how_it_ended(status)}, and is restarted ({times}).")
            if not peer.rank:
                check = partial(check_same_job, self._plan)
                self._starts |= read_starts({0: self._starts[0].folder}, self._plan.config, check)
            self._start(peer)
            self._write_listing()

    def close(self) -> None:
        end([self._children[peer] for peer in sorted(self._children)])  # servers first, so that none records the loss
        for port in self._ports.values():
            port.close()
        self._listing.unlink(missing_ok=True)

    def _start(self, peer: Peer) -> None:
        plan, launcher, rank = self._plan, self._launcher, peer.rank
        peers, port = peers_of(peer, plan.config), self._ports.get(peer)
        endpoint = Endpoint(self._credentials[peer], peers, plan.config.deadline, self._addresses.get, port)
        if is_further_shard(peer, plan.config):
            main = partial(_shard, plan, endpoint, self._starts[0].folder)
        elif peer.role == "server":
            display = Callback() if rank else self._display
            main = partial(_server, plan, endpoint, self._starts[rank], self._stop, display, launcher)
        else:
            main = partial(serve_as_worker, plan, endpoint, plan.config.workers, partial(launcher.note_ready, rank))
        not_its_own = [other for other in self._ports.values() if other is not port]
        try:
            self._children[peer] = Child(partial(_run_as, peer, main, not_its_own), peer.slug)
        except OSError as error:
            advice = "Lower workers, or set transport to inprocess."
            raise RunError(f"cannot start {peer}: {error.strerror}. {advice}") from None
        if peer.role == "worker":
            launcher.note_process(rank, self._children[peer].pid)
        may_restart = launcher.may_restart(rank) if peer.role == "worker" else plan.config.shards > 1
        if not may_restart:  # or else its next process gets the port
            self._release_port(peer)

    def _restart(self, peer: Peer, status: int) -> None:
        self._launcher.note_restart(peer.rank)
        count = self._launcher.restarts[peer.rank]
        log.warning(f"{peer} {how_it_ended(status)}, and is restarted ({count} of at most {MOST_RESTARTS} times).")
        try:
            self._start(peer)
        except RunError as error:  # the run may do without it
            log.warning(str(error))
            self._give_up_on(peer)
        self._write_listing()

    def _give_up_on(self, peer: Peer) -> None:
        self._launcher.note_gone(peer.rank)
        self._release_port(peer)

    def _release_port(self, peer: Peer) -> None:
        if peer in self._ports:
            self._ports.pop(peer).close()

    def _write_listing(self) -> None:
        children = sorted(self._children.items())
        listed = [{"role": peer.role, "rank": peer.rank, "pid": child.pid} for peer, child in children]
        write_text(self._listing, strict_json(listed, indent=1) + "\n")


def _throw_away_credentials(plan: Plan) -> dict[Peer, Credentials]:
    servers, workers, job = plan.config.server_processes, plan.config.workers, identity(plan)
    if plan.config.transport == "rpc":
        return {peer: Credentials(peer, job, ring) for peer, ring in new_keyrings(servers, workers).items()}
    authority = Certificate.new_authority()
    return {peer: Credentials(peer, job, certificate=authority.issue(peer)) for peer in all_peers(servers, workers)}


def _server(
    plan: Plan, endpoint: Endpoint, start: Start, stop: StopRequest, display: Callback, launcher: LocalLauncher
) -> None:
    serve_as_server(plan, _with_gateways(plan, endpoint), start, stop, display, launcher)


def _shard(plan: Plan, endpoint: Endpoint, out: Path) -> None:
    """It heeds no signal, since the first shard needs it to save. The launcher ends it."""
    serve_as_shard(plan, _with_gateways(plan, endpoint), out, StopRequest(), A_WEEK)


def _with_gateways(plan: Plan, endpoint: Endpoint) -> Endpoint:
    if plan.config.transport == "rpc" and plan.config.isolate:
        return replace(endpoint, fork_server=new_fork_server(endpoint.credentials, endpoint.deadline))
    return endpoint


def _run_as(peer: Peer, main: Callable[[], None], not_its_own: list[socket.socket]) -> None:
    ignore_signals(signal.SIGINT, signal.SIGHUP)  # they reach all, and the launcher passes them on to the servers
    if peer.role == "worker":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if peer != Peer("server", 0):
        log.addFilter(lambda record: record.levelno < logging.INFO)  # they would repeat what server 0 says
    for listener in not_its_own:
        listener.close()
    try:
        main()
    except Exception as error:
        if peer.role == "worker":
            log.filters.clear()
            log.warning(f"{peer} stopped: {cause(error)}")
        raise


def _error_of(peer: Peer, child: Child) -> QuorumError | None:
    status = child.wait()
    if status == 0:
        return None
    death = f"{peer} {how_it_ended(status)}. Add --resume to go on from the last checkpoint."
    return child.last_words() or RunError(death)


def _supervise_shards(processes: _Processes, stop: StopRequest) -> None:
    is_told = False
    while True:
        first = processes.of_role("server")[MASTER]
        if stop.requested and not is_told:
            is_told = True
            first.terminate()
        wait([first.sentinel], timeout=0.1)
        has_ended = first.poll() is not None
        if first.poll() != 0:
            processes.restart_killed_shards()
        if has_ended and processes.of_role("server")[MASTER] is first:
            break
        processes.restart_dead_workers()
    if error := _error_of(MASTER, first):
        raise error


def _supervise(plan: Plan, processes: _Processes, stop: StopRequest) -> int:
    """Wait for the servers. Once one has finished, a frozen one gets only so much longer."""
    servers = processes.of_role("server")
    running, told, waited = list(servers.values()), False, 0.0
    while running and waited < 2 * plan.config.deadline + 10:
        if stop.requested and not told:
            told = True
            for server in running:
                server.terminate()
        wait([server.sentinel for server in running], timeout=0.1)
        running = [server for server in running if server.poll() is None]
        if running:
            processes.restart_dead_workers()
        if any(server.poll() == 0 for server in servers.values()):
            waited += 0.1
    end(running)
    errors = [_error_of(peer, server) for peer, server in servers.items()]
    honest = errors[: plan.config.servers - plan.config.f_servers]
    if None not in honest:
        raise next(error for error in honest if error is not None)
    for peer, error in zip(servers, errors, strict=True):
        if error is not None:
            log.warning(f"{peer} did not finish, but the run did.")
    return honest.index(None)
