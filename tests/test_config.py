import logging
import subprocess
import sys

import pytest
import torch
import yaml

from quorumsgd import Config, QuorumError
from quorumsgd.config.load import config_data, config_yaml, load_config
from quorumsgd.plan.prepare import prepare

CLEAN = "workers: 9\nf: 2\nrule: multi_krum\noptimizer: {name: sgd, lr: 0.001}\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.fixture
def resolved(tmp_path):
    def resolve(text, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config_data(prepare(load_config(path, overrides)).config)

    return resolve


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("multi_krum", "Multi-Krum"),
        CLEAN.replace("multi_krum", "[{name: MultiKrum}]"),
        CLEAN.replace("sgd", "SGD").replace("9", "'9'"),
        CLEAN.replace("name: sgd, ", "").replace("9", "09"),
        CLEAN + "attack:\ntransport: RPC\ndevice: Auto\n",
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        "---\n# a comment\n" + CLEAN + "...\n",
    ],
)
def test_other_spellings_read_as_meant(resolved, text):
    config = resolved(text)
    assert config == resolved(CLEAN)
    assert (config["workers"], config["rule"]["name"], config["optimizer"]["lr"]) == (9, "multi_krum", 0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wrokers: 3", "no config key 'wrokers'. Did you mean workers"),
        ("lr: 0.1", "Did you mean optimizer.lr"),
        ("rule: medain", "rule: there is no rule named 'medain'. Did you mean median"),
        ("model: resnet81", "Did you mean resnet"),
        ("attack: {name: alie, zz: 1}", "attack alie has no option 'zz'. Did you mean z"),
        ("optimizer: {name: adam, weight_decy: 1}", "Did you mean weight_decay"),
        ("optimizer: {lr: -1}", "optimizer sgd cannot be built.*learning rate"),
        ("optimizer: {lr: '0,1'}", "optimizer.lr cannot be '0,1'"),
        ("optimizer: {lr: .nan}", "optimizer.lr cannot be nan"),
        ("optimizer: lbfgs", "Use adam"),
        ("schedule: multi_step", "Set schedule.milestones"),
        (
            "{rule: krum, f: 3, workers: 7}",
            r"at least 9 workers \(2f \+ 3\), but workers is 7.\n.* 9 or more, or set f to 2",
        ),
        ("{f: 3, workers: 6, audit: false}", "f=3 needs at least 7 workers"),
        ("{f: 6, workers: 6}", "f=6 needs at least 7 workers, since one must be honest"),
        ("{attack: nan, attackers: 7}", "Set attackers to 6 or less"),
        ("workers: true", "workers cannot be True"),
        ("steps: 1.5", "steps cannot be 1.5"),
        ("steps: 0", "greater than or equal to 1"),
        ("quorum: 8", "Set quorum to 7 or less"),
        ("workers: 2000", "Set workers to 1437 or less"),
        ("device: gpu", "should be auto, cpu, cuda"),
        ("model: convnet", "needs images of at least 16 x 16"),
        ("loss: nll", "Use cross_entropy"),
        ("loss: mse", "does not fit data digits under loss mse"),
        ("data: {name: fashion_mnist, root: nowhere}", "lacks train-images-idx3-ubyte.gz"),
        ("model: missing.py:Net", "there is no file .*missing.py"),
        ("model: json:nothing", "json defines no 'nothing'"),
        ("{servers: 2, f_servers: 1}", "needs at least 3 servers"),
        ("{servers: 4, f_servers: 1, model_rule: krum}", "Set servers to 6 or more"),
        ("cluster: {workers: [a:1]}", "workers is 7, but cluster.workers lists 1"),
        ("{workers: 2, cluster: {workers: [a:1, A:1]}}", "lists a:1 2 times"),
        ("{workers: 1, cluster: {workers: [a]}}", "cluster.workers.0 cannot be 'a'"),
        ("{workers: 1, cluster: {workers: [a..b:1]}}", "should be a host name"),
        ("cluster: {worker: []}", "Did you mean workers"),
        ("format: 3", "Upgrade quorumsgd"),
        ("f: 1\nsteps: 3\nf: 2", "'f' is given twice, on lines 1 and 3"),
        ("model: {name: mlp, hidden: 1, hidden: 2}", "given twice"),
        ("model:\n\tname: mlp", "line 2.*Use spaces"),
        ("f:\u00a01\nsteps: 2", "no-break spaces"),
        ("steps:100", "not keys"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("seed: !!int x", "cannot be read"),
        (b"seed: \xff\xfa", "Save it as UTF-8"),
        pytest.param(BOMB, "too large", id="alias bomb"),
        ("a: &a [*a]", "too large"),
        pytest.param("a: " + "[" * 5000, "too large", id="deep"),
        pytest.param("# " + "x" * 300_000, "larger than 256 KiB", id="oversized"),
    ],
)
def test_bad_input_names_the_key_and_the_fix(resolved, text, message):
    with pytest.raises(QuorumError, match=f"(?s){message}") as caught:
        resolved(text)
    assert caught.value.exit_status == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_cuda_without_a_gpu_is_an_error(resolved):
    with pytest.raises(QuorumError, match="no CUDA device"):
        resolved("device: cuda")


def test_overrides_apply_in_order_and_a_bare_name_resets_options(resolved):
    text = "f: 1\nattack: {name: alie, z: 1}"
    assert resolved(text, "attack.z=2")["attack"] == {"name": "alie", "z": 2}
    assert resolved(text, "attack.z=2", "attack=ipm")["attack"] == {"name": "ipm", "epsilon": 0.1}
    assert resolved(text, "attack=ipm", "attack.epsilon=3")["attack"]["epsilon"] == 3
    assert resolved(text, "split={name: dirichlet}", "optimizer.lr=1e-2")["optimizer"] == {"name": "sgd", "lr": 0.01}
    assert resolved(text, "rule=arc+flag", "rule.r=2")["rule"][1]["r"] == 2
    assert resolved(text, "rule=[arc, flag]", "rule.1.r=3")["rule"][1]["r"] == 3
    for bad in ("steps", "=1", "f.x=1"):
        with pytest.raises(QuorumError, match="--set"):
            resolved(text, bad)


@pytest.mark.parametrize(
    ("given", "rule", "audit", "rule_without_f"),
    [
        ("auto", "auto", {"replies": 1, "tolerance": 0.01, "by": "auto"}, "auto"),
        ("false", "auto", False, "average"),
    ],
)
def test_the_resolved_config_records_every_default_and_reads_back_as_itself(
    resolved, given, rule, audit, rule_without_f
):
    config = resolved("{f: 2, attack: reverse, optimizer: {name: adam, betas: [0.5, '0.9']}}", f"audit={given}")
    assert (config["rule"], config["audit"]) == (rule, audit)
    assert (config["attackers"], config["quorum"]) == (2, 5)
    assert config["optimizer"] == {"name": "adam", "betas": [0.5, 0.9], "lr": 0.001}
    text = config_yaml(Config(**config))
    assert yaml.safe_load(text) == resolved(text) == config
    assert (resolved(f"audit: {given}")["rule"], resolved("f: 1")["attackers"]) == (rule_without_f, 0)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("{f: 1, attackers: 2, attack: reverse}", "more than f=1"),
        ("attack: reverse", "no attackers"),
        ("", "sets no keys"),
        ("{f: 1, attack: alie}", "z is 0.00 here"),
        ("{servers: 3, f_servers: 1}", "can stop the run"),
    ],
)
def test_doubtful_settings_run_with_a_warning(resolved, caplog, text, warning):
    with caplog.at_level(logging.WARNING, "quorumsgd"):
        resolved(text)
    assert caplog.text.count(warning) == 1


def test_config_raises_the_packages_own_error():
    with pytest.raises(QuorumError, match="Did you mean steps"):
        Config(step=3)


def test_the_package_and_its_help_do_not_import_torch():
    script = "import sys, quorumsgd.cli as c\ntry: c.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert "usage: quorumsgd" in subprocess.check_output([sys.executable, "-c", script], text=True)
