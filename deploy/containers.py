"""Writes what runs a job in containers: Kubernetes manifests, a Compose file and a Dockerfile."""

import json
import os
import re
import secrets
import time
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from quorumsgd.config.cluster import Peer, Role, all_peers
from quorumsgd.config.schema import Config
from quorumsgd.config.yaml_text import dump_yaml
from quorumsgd.deploy.job import check_folder, deployed
from quorumsgd.deploy.keys import KeyOptions, file_name, write_keys, write_private
from quorumsgd.deploy.supervisor import node_arguments
from quorumsgd.errors import InputError, shown
from quorumsgd.launch.endpoint import has_port

PORT, USER = 29500, 1000
ROLES: tuple[Role, Role] = ("server", "worker")
CONFIG, KEYS, OUT = "/job/config/job.yaml", "/job/keys", "/job/out"
# The Compose user has no home in an image, whichever one it is.
CACHES = {"HOME": "/tmp", "USER": "quorumsgd", "XDG_CACHE_HOME": "/tmp/cache", "TRITON_CACHE_DIR": "/tmp/cache/triton"}
WRAPPER = ["python", "-m", "quorumsgd.deploy.pod"]
SECRET_BYTES = 200_000  # `kubectl apply` copies an object into an annotation, which may have 256 KiB
Manifest = dict[str, Any]


@dataclass(frozen=True)
class Containers:
    config: Config
    name: str
    image: str
    gpus: int
    storage: str
    data_claim: str | None
    expose: str | None  # the type of a Service for each server, through which outside workers dial it
    outside: int  # how many workers, from the highest rank down, run elsewhere
    # A server's volume outlives its job, so each job has a folder of its own there.
    folder: str = field(default_factory=lambda: f"{OUT}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")

    def write(self, out: Path) -> None:
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", self.name):
            raise InputError(f"--name is {shown(self.name)}. Use up to 40 small letters, digits and hyphens.")
        if not re.fullmatch(r"[1-9][0-9]*[KMGT]i?", self.storage):
            raise InputError(f"--storage is {shown(self.storage)}. Give a size such as 10Gi.")
        if self.gpus < 0 or not self.gpus and self.config.device.startswith("cuda"):
            raise InputError(f"--gpus is {self.gpus}, and device is {self.config.device}. Add --gpus 1.")
        if (self.expose or self.outside) and self.config.transport != "grpc":
            raise InputError("only with transport grpc can workers dial in from outside. Set that, or drop --expose.")
        if not 0 <= self.outside <= self.config.workers * bool(self.expose):
            raise InputError(
                f"--outside is {self.outside}. Add --expose, and give at most workers={self.config.workers}."
            )
        check_folder(out, resume=False)
        job = self._job()
        keys = write_keys(out / "keys", self.config.options(KeyOptions))
        keys = [path for path in keys if path.stem in {peer.slug for peer in self._peers}]
        of_role = {role: self._secrets(role, keys) for role in ROLES}
        manifests = [
            self._object("v1", "ConfigMap", self.name, data={"job.yaml": job}),
            self._service(),
            *(self._exposure(rank) for rank in range(self.config.server_processes if self.expose else 0)),
            self._network_policy(),
            *(self._stateful_set(role, of_role[role]) for role in ROLES),
        ]
        (out / "manifests").mkdir()
        (out / "manifests/job.yaml").write_text(_documents(manifests), encoding="utf-8")
        write_private(out / "manifests/secrets.yaml", _documents(of_role["server"] + of_role["worker"]))
        (out / "job.yaml").write_text(job, encoding="utf-8")
        services = {peer.slug: self._compose_service(peer) for peer in self._peers}
        (out / "compose.yaml").write_text(dump_yaml({"name": self.name, "services": services}), encoding="utf-8")
        (out / "Dockerfile").write_text(files("quorumsgd.deploy").joinpath("Dockerfile").read_text())
        for peer in self._peers:  # Docker would make them for root
            (out / _own_folder(peer)).mkdir(parents=True, exist_ok=True)

    @property
    def _peers(self) -> list[Peer]:
        """Those that run in containers."""
        return all_peers(self.config.server_processes, self.config.workers - self.outside)

    def _host(self, peer: Peer) -> str:
        return f"{self.name}-{peer.slug}.{self.name}"  # a pod's name in its headless Service

    def _job(self) -> str:
        cluster = {
            f"{role}s": [f"{self._host(peer)}:{PORT}" for peer in self._peers if peer.role == role]
            for role in ROLES[: 1 if self.config.transport == "grpc" else 2]
        }
        return dump_yaml(deployed(self.config, cluster) | {"keys": KEYS})

    def _labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "quorumsgd", "app.kubernetes.io/instance": self.name}
        return labels | ({"app.kubernetes.io/component": role} if role else {})

    def _object(self, version: str, kind: str, name: str, **body: Any) -> Manifest:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": self._labels()}, **body}

    def _secrets(self, role: Role, keys: list[Path]) -> list[Manifest]:
        """Spread a role's key files over as many Secrets as they need."""
        parts: list[dict[str, str]] = [{}]
        size = 0
        for path in (path for path in keys if path.name.startswith(role)):
            text = path.read_text()
            length = len(json.dumps({path.name: text}))
            if size and size + length > SECRET_BYTES:
                parts.append({})
                size = 0
            parts[-1][path.name] = text
            size += length
        names = [f"{self.name}-{role}", *(f"{self.name}-{role}-{number}" for number in range(1, len(parts)))]
        return [self._object("v1", "Secret", name, stringData=part) for name, part in zip(names, parts, strict=True)]

    def _service(self) -> Manifest:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": self._labels()}
        return self._object("v1", "Service", self.name, spec=spec | {"ports": [{"name": "door", "port": PORT}]})

    def _exposure(self, rank: int) -> Manifest:
        """It passes TCP through, since the server checks the certificates, and keeps each caller's own address."""
        selector = self._labels("server") | {"apps.kubernetes.io/pod-index": str(rank)}
        spec = {"type": self.expose, "externalTrafficPolicy": "Local", "selector": selector}
        return self._object("v1", "Service", f"{self.name}-outside-{rank}", spec=spec | {"ports": [{"port": PORT}]})

    def _network_policy(self) -> Manifest:
        """Under rpc only this job's servers reach its pods, on any port, since the system picks the one for RPC."""
        ingress: list[Manifest] = [{"from": [{"podSelector": {"matchLabels": self._labels("server")}}]}]
        if self.config.transport == "grpc":
            callers = {} if self.expose else {"from": [{"podSelector": {"matchLabels": self._labels()}}]}
            ingress = [{"ports": [{"port": PORT}], **callers}]
        if metrics := self.config.prometheus:
            ingress.append({"ports": [{"port": metrics.port + rank} for rank in range(self.config.servers)]})
        spec = {"podSelector": {"matchLabels": self._labels()}, "policyTypes": ["Ingress"], "ingress": ingress}
        return self._object("networking.k8s.io/v1", "NetworkPolicy", self.name, spec=spec)

    def _stateful_set(self, role: Role, key_secrets: list[Manifest]) -> Manifest:
        sources = [{"secret": {"name": each["metadata"]["name"]}} for each in key_secrets]
        volumes: list[Manifest] = [
            {"name": "config", "configMap": {"name": self.name}},
            {"name": "keys", "projected": {"sources": sources, "defaultMode": 0o440}},
            {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},  # the usual 64 MB are too few for loaders
        ]
        if self.data_claim:
            volumes.append({"name": "data", "persistentVolumeClaim": {"claimName": self.data_claim, "readOnly": True}})
        pod = {
            "automountServiceAccountToken": False,
            "securityContext": {"runAsNonRoot": True, "runAsUser": USER, "fsGroup": USER},
            "containers": [self._container(role)],
            "volumes": volumes,
        }
        if role == "server" and self.config.server_processes > 1:  # shards need links of their own, and replicas hosts
            apart = {"labelSelector": {"matchLabels": self._labels(role)}, "topologyKey": "kubernetes.io/hostname"}
            preferred = [{"weight": 100, "podAffinityTerm": apart}]
            pod["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
        spec = {
            "serviceName": self.name,
            "replicas": sum(peer.role == role for peer in self._peers),
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": self._labels(role)},
            "template": {"metadata": {"labels": self._labels(role)}, "spec": pod},
        }
        if role == "server":
            claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": self.storage}}}
            spec["volumeClaimTemplates"] = [{"metadata": {"name": "out"}, "spec": claim}]
        else:
            volumes.append({"name": "out", "emptyDir": {}})
        return self._object("apps/v1", "StatefulSet", f"{self.name}-{role}", spec=spec)

    def _container(self, role: Role) -> Manifest:
        port = PORT if has_port(role, self.config) else 0
        suffix = Path(file_name(self.config.transport, Peer(role, 0))).suffix
        key, own_key = f"{role}-$(RANK){suffix}", f"{KEYS}/own{suffix}"
        probe = {"exec": {"command": [*WRAPPER, "probe", f"{self.folder}/pod", str(port)]}, "timeoutSeconds": 10}
        index = {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}
        mounts = [
            {"name": "config", "mountPath": os.path.dirname(CONFIG), "readOnly": True},
            # Only this pod's file of the Secrets is mounted.
            {"name": "keys", "mountPath": own_key, "subPathExpr": key, "readOnly": True},
            {"name": "out", "mountPath": OUT},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
            *([{"name": "data", "mountPath": "/data", "readOnly": True}] if self.data_claim else []),
        ]
        out = self.folder if role == "server" else f"{self.folder}/model"
        arguments = [*node_arguments(role, "$(RANK)", CONFIG, out), f"--set=keys={own_key}"]
        return {
            "name": role,
            "image": self.image,
            "command": [*WRAPPER, "run", f"{self.folder}/pod", "quorumsgd", *arguments],
            "env": [{"name": "RANK", "valueFrom": index}],
            "volumeMounts": mounts,
            "resources": {"requests": {"cpu": str(self.config.threads)}}
            | ({"limits": {"nvidia.com/gpu": str(self.gpus)}} if self.gpus else {}),
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "startupProbe": probe | {"periodSeconds": 5, "failureThreshold": 240},
            "livenessProbe": probe | {"periodSeconds": 30},
        }

    def _compose_service(self, peer: Peer) -> Manifest:
        key = file_name(self.config.transport, peer)
        service: Manifest = {
            "image": self.image.replace("$", "$$"),
            "entrypoint": [*WRAPPER, "compose", "/tmp/supervisor", "quorumsgd"],
            "command": node_arguments(peer.role, peer.rank, CONFIG, OUT),
            "user": f"{os.getuid()}:{os.getgid()}",  # who can read the key files
            "environment": CACHES,
            "shm_size": "2gb",  # for the loaders' batches
            "stop_grace_period": "30s",
            "networks": {"default": {"aliases": [self._host(peer)]}},
            "volumes": [f"./job.yaml:{CONFIG}:ro", f"./keys/{key}:{KEYS}/{key}:ro"],
        }
        service["volumes"].append(f"./{_own_folder(peer)}:{OUT}")
        if peer.role == "server" and self.expose:
            service["ports"] = [f"{PORT + peer.rank}:{PORT}"]
        if self.gpus:
            # A count would give every container the same first GPUs. Given all, the ranks take them in turn.
            gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
            service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
        return service


def _own_folder(peer: Peer) -> str:
    """Under Compose: for the run, or for a worker's copy of the model."""
    return "out" if peer.role == "server" else f"copies/{peer.slug}"


def _documents(manifests: list[Manifest]) -> str:
    return "---\n".join(map(dump_yaml, manifests))
