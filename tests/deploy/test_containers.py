import json
import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from quorumsgd.config.consistency import settle
from quorumsgd.config.load import load_config
from quorumsgd.deploy import pod, supervisor
from tests.commands import until
from tests.runs.jobs import cluster, start_server

JOB = {"workers": 5, "f": 1, "servers": 4, "f_servers": 1, "prometheus": "0.0.0.0:9100"}


@pytest.fixture
def written(commands, tmp_path):
    options = ["--name", "job", "--gpus", 1, "--data-claim", "data"]
    commands.start("deploy", "kubernetes", commands.config(**JOB), "--out", "out", *options).succeeds()
    documents = [
        each for path in (tmp_path / "out/manifests").iterdir() for each in yaml.safe_load_all(path.read_text())
    ]
    return tmp_path / "out", {(each["kind"], each["metadata"]["name"]): each for each in documents}


def test_manifests_and_the_compose_file_fit_their_schemas(written):
    out, manifests = written
    for manifest in manifests.values():
        kubernetes_validate.validate(manifest, "1.30", strict=True)
    with pytest.raises(kubernetes_validate.utils.ValidationError):
        kubernetes_validate.validate(manifests["Service", "job"] | {"spec": {"clusterIp": "None"}}, "1.30", strict=True)
    subprocess.run(
        [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec", out / "compose.yaml"],
        check=True,
    )
    assert "ENTRYPOINT" in (out / "Dockerfile").read_text()


def test_the_parts_refer_to_each_other(written):
    out, manifests = written
    config = load_config(yaml.safe_load(manifests["ConfigMap", "job"]["data"]["job.yaml"]))
    workers, servers = (manifests["StatefulSet", f"job-{role}"]["spec"] for role in ("worker", "server"))
    assert (workers["replicas"], servers["replicas"], workers["serviceName"]) == (5, 4, "job")
    assert str(config.cluster.workers[4]) == "job-worker-4.job:29500"
    (admitted,) = manifests["NetworkPolicy", "job"]["spec"]["ingress"][0]["from"]
    assert (
        admitted["podSelector"]["matchLabels"]
        == servers["template"]["metadata"]["labels"]
        != workers["template"]["metadata"]["labels"]
    )
    for spec in (workers, servers):
        (container,) = spec["template"]["spec"]["containers"]
        volumes = [each["name"] for each in spec["template"]["spec"]["volumes"]]
        volumes += [each["metadata"]["name"] for each in spec.get("volumeClaimTemplates", [])]
        assert sorted(mount["name"] for mount in container["volumeMounts"]) == sorted(volumes)
        assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    worker_keys, server_keys = (manifests["Secret", f"job-{role}"]["stringData"] for role in ("worker", "server"))
    assert (
        json.loads(worker_keys["worker-3.key"])["keys"]["server-2"]
        == json.loads(server_keys["server-2.key"])["keys"]["worker-3"]
    )
    assert (out / "manifests/secrets.yaml").stat().st_mode & 0o077 == 0
    services = yaml.safe_load((out / "compose.yaml").read_text())["services"]
    assert services["worker-4"]["networks"]["default"]["aliases"] == ["job-worker-4.job"]
    assert all((out / volume.partition(":")[0]).exists() for each in services.values() for volume in each["volumes"])


def test_a_second_job_of_one_name_shares_no_folder_with_the_first(written, commands, tmp_path):
    commands.start("deploy", "kubernetes", "job.yaml", "--out", "again", "--name", "job").succeeds()
    first, second = (
        set(re.findall(r"/job/out/[\w/-]+", (tmp_path / out / "manifests/job.yaml").read_text()))
        for out in ("out", "again")
    )
    assert len(first) == len(second) == 3 and not first & second  # the run's, the pod's and a worker's copy


def test_under_grpc_a_service_lets_outside_workers_dial_each_server(commands, tmp_path):
    arguments = ["deploy", "kubernetes", commands.config(**JOB), "--out", "out", "--expose", "--outside", 2]
    assert commands.start(*arguments).wait() == 2
    commands.start(*arguments, "--set", "transport=grpc").succeeds()
    documents = [each for path in tmp_path.glob("out/manifests/*") for each in yaml.safe_load_all(path.read_text())]
    for document in documents:
        kubernetes_validate.validate(document, "1.30", strict=True)
    found = {(each["kind"], each["metadata"]["name"].removeprefix("quorumsgd")): each for each in documents}
    service = found["Service", "-outside-3"]["spec"]
    assert (service["type"], service["selector"]["apps.kubernetes.io/pod-index"]) == ("LoadBalancer", "3")
    assert found["NetworkPolicy", ""]["spec"]["ingress"][0] == {"ports": [{"port": 29500}]}
    assert found["StatefulSet", "-worker"]["spec"]["replicas"] == 3 and (tmp_path / "out/keys/worker-4.pem").exists()
    assert sorted(found["Secret", "-worker"]["stringData"]) == ["worker-0.pem", "worker-1.pem", "worker-2.pem"]
    assert "worker-$(RANK).pem" in str(found["StatefulSet", "-worker"]) and "authority.pem" not in str(documents)


def test_the_keys_of_many_workers_fit_kubectl_apply(commands, tmp_path):
    commands.start("deploy", "kubernetes", commands.config(workers=300, transport="grpc"), "--out", "out").succeeds()
    documents = [each for path in tmp_path.glob("out/manifests/*") for each in yaml.safe_load_all(path.read_text())]
    assert max(len(json.dumps(each)) for each in documents) < 256 * 1024
    found = {(each["kind"], each["metadata"]["name"]): each for each in documents}
    volumes = found["StatefulSet", "quorumsgd-worker"]["spec"]["template"]["spec"]["volumes"]
    (sources,) = (volume["projected"]["sources"] for volume in volumes if volume["name"] == "keys")
    mounted = [item for each in sources for item in found["Secret", each["secret"]["name"]]["stringData"].items()]
    assert sorted(mounted) == sorted((path.name, path.read_text()) for path in tmp_path.glob("out/keys/worker-*"))
    assert len(mounted) == 300


def exiting_with(statuses, notes):
    """Return a command that adds a byte to a file each time it runs, and ends with the next of these statuses."""
    return ["sh", "-c", f'set -- {statuses}; touch "$0"; shift $(wc -c <"$0"); printf x >>"$0"; exit $1', notes]


@pytest.mark.parametrize(("statuses", "last"), [("3", 3), ("0", 0), ("2", 2), ("1 75 3", 3)])
def test_compose_restarts_only_what_may_yet_work(written, tmp_path, statuses, last):
    service = yaml.safe_load((written[0] / "compose.yaml").read_text())["services"]["server-0"]
    assert "restart" not in service
    wrapper = [sys.executable, *service["entrypoint"][1:-2], tmp_path / "supervisor"]
    ended = subprocess.run([*wrapper, *exiting_with(statuses, tmp_path / "starts")], cwd=Path(__file__).parents[2])
    assert (ended.returncode, len((tmp_path / "starts").read_text())) == (last, len(statuses.split()))


def test_a_pod_rests_after_a_diverged_run(tmp_path):
    command = [sys.executable, "-m", pod.__name__, "run", tmp_path / "pod", *exiting_with("3 0", tmp_path / "starts")]
    for _ in range(2):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as container:
            try:
                assert "has diverged" in container.stdout.readline() and pod.is_healthy(tmp_path / "pod", 29500)
            finally:
                container.terminate()
    assert (tmp_path / "starts").read_text() == "x"


def test_containers_can_use_their_gpus(written):
    out, _ = written
    for service in yaml.safe_load((out / "compose.yaml").read_text())["services"].values():
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == "all"
        assert service["environment"]["TRITON_CACHE_DIR"].startswith("/tmp/")
    (library_path,) = re.findall(r"LD_LIBRARY_PATH=(\S+)", (out / "Dockerfile").read_text())
    assert "/usr/local/nvidia/lib64" in library_path.split(":")


def test_a_pod_is_healthy_while_it_listens_and_rests_once_its_job_has_finished(commands, tmp_path):
    port = int(cluster(commands, workers=1, steps=3, keys="keys")["cluster"]["workers"][0].partition(":")[2])
    commands.start("keys", "job.yaml").succeeds()
    worker = [
        sys.executable,
        "-m",
        "quorumsgd",
        "worker",
        tmp_path / "job.yaml",
        "--rank=0",
        f"--out={tmp_path}/model",
        f"--set=keys={tmp_path}/keys/worker-0.key",
    ]
    command, folder = [sys.executable, "-m", pod.__name__, "run", tmp_path / "pod", *worker], tmp_path / "pod"
    assert not pod.is_healthy(folder, port)
    for is_restart in (False, True):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as container:
            try:
                if not is_restart:
                    until(lambda: pod.is_healthy(folder, port))
                    assert not pod.is_healthy(folder, port + 1)
                    start_server(commands).succeeds()
                    assert "listens" in container.stdout.readline()
                    assert f"has the model in {tmp_path}/model" in container.stdout.readline()
                assert "rests" in container.stdout.readline() and container.poll() is None
                assert supervisor.read_state(folder)["state"] == "finished" and pod.is_healthy(folder, port)
            finally:
                container.terminate()


def test_each_shard_is_a_server_pod_with_its_own_key_and_volume(commands, tmp_path):
    commands.start("deploy", "kubernetes", commands.config(workers=2, shards=3), "--out", "out").succeeds()
    manifests = list(yaml.safe_load_all((tmp_path / "out/manifests/job.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.30", strict=True)
    (servers,) = (each["spec"] for each in manifests if each["metadata"]["name"].endswith("-server"))
    assert servers["replicas"] == 3 and servers["volumeClaimTemplates"]
    assert "podAntiAffinity" in servers["template"]["spec"]["affinity"]
    assert len(settle(load_config(tmp_path / "out/job.yaml")).cluster.servers) == 3
    assert len(list(tmp_path.glob("out/keys/server-*"))) == 3
