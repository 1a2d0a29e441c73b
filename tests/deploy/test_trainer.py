import re
import subprocess
import sys
from pathlib import Path

import pytest

from quorumsgd import QuorumError, run
from quorumsgd.cli.trainer.flags import build_parser, csv_path, translate
from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import check_built_in
from tests.commands import metrics, summary, until
from tests.hosts import address
from tests.runs.training import needs_fashion


def flags(line=""):
    return build_parser().parse_args(["--master", "127.0.0.1", *line.split()])


def trainer(commands, port, rank, line, **options):
    return commands.start(
        "trainer.py", "--master", "127.0.0.1", "--port", port, "--rank", rank, *line.split(), **options
    )


@needs_fashion
def test_six_processes_in_any_order_train_with_flag_and_write_the_csv(commands, tmp_path):
    port = commands.addresses(1)[0].partition(":")[2]
    line = "--dataset fmnist --model mlp --num_workers 5 --fw 1 --gar flag --r_col 3 --attack reverse --batch 300"
    line += (
        ' --num_iter 90 --lr_update_freq 2 --acc_freq 50 --log True --bench True --opt_args {"lr":"0.2"} --savedir out/'
    )
    (tmp_path / "out").mkdir()
    table = tmp_path / "out/flag_5_1_reverse_mlp_fmnist_none_none_300_0.2_3_0_1001.csv"
    table.write_text("an earlier result")
    started = [trainer(commands, port, rank, line) for rank in (4, 1, 5)]
    until(lambda: all("listens" in command.output for command in started))
    started += [trainer(commands, port, rank, line) for rank in (0, 3, 2)]
    outputs = [command.succeeds().output for command in started]
    header, *rows = table.read_text().splitlines()
    assert header == "Epoch,Loss,Accuracy,Time" and len(rows) == 3  # an epoch is 60,000 // 1,500 = 40 steps
    assert all(re.fullmatch(rf"{epoch},\d\.\d{{4}},\d+\.\d\d,\d+\.\d{{3}}", row) for epoch, row in enumerate(rows))
    assert float(rows[-1].split(",")[2]) > 65 and table.with_suffix(".old1").read_text() == "an earlier result"
    assert [record["lr"] for record in metrics(table.with_suffix(".run1"))[79:81]] == pytest.approx([0.2, 0.04])
    assert [outputs[3].count(part) for part in (": loss", "%, time", "bandwidth", "Self CPU time total")] == [
        90,
        2,
        90,
        1,
    ]


def test_other_hosts_need_the_keys_that_the_error_names_and_then_find_each_other(commands, hosts, tmp_path):
    line = f"--master {address(0)} --dataset digits --model mlp --batch 32 --num_iter 60 --gar median --attack reverse"
    line += " --num_ps 4 --fps 1 --num_workers 3 --fw 1"
    for rank in (0, 4):
        keyless = trainer(commands, 29500, rank, line, namespace=hosts[0])
        assert keyless.wait() == 2 and "beyond loopback" in keyless.output and "--set insecure=true" in keyless.output
    assert not list(tmp_path.glob("median_*"))
    make_keys, use_keys = re.search(r"`quorumsgd (keys .*?)`.*`(--set keys=.*?)`", keyless.output).groups()
    commands.start(*make_keys.split()).succeeds()
    line += f" {use_keys}"
    for command in [trainer(commands, 29500, rank, line, namespace=hosts[rank % 4]) for rank in reversed(range(7))]:
        command.succeeds()
    (out,) = tmp_path.glob("*.run1")
    alone = load_config(out / "config.yaml", ["servers=1", "f_servers=0", "server_attack=none", "transport=inprocess"])
    assert summary(out)["model_sha256"] == run(alone)["model_sha256"]
    (second_server,) = tmp_path.glob("*.server1-run1/server-1")
    assert summary(second_server)["model_sha256"] == summary(out)["model_sha256"]


def test_insecure_allows_other_hosts_without_keys_and_each_process_warns(commands, hosts):
    line = f"--master {address(0)} --dataset digits --model mlp --num_iter 2 --set insecure=true"
    started = [trainer(commands, 29500, rank, line, namespace=hosts[rank]) for rank in range(2)]
    assert [command.succeeds().output.count("has no keys") for command in started] == [1, 1]


def test_a_diverged_run_says_so_and_exits_3(commands):
    port = commands.addresses(1)[0].partition(":")[2]
    line = '--dataset digits --model mlp --num_iter 20 --opt_args {"lr":"1e30"}'
    server, _ = (trainer(commands, port, rank, line) for rank in range(2))
    assert server.wait() == 3 and "diverged after" in server.output


def test_a_repeated_a_different_and_a_missing_rank_are_named(commands):
    port, line = (
        commands.addresses(1)[0].partition(":")[2],
        "--dataset digits --model mlp --num_workers 3 --set patience=8",
    )
    master = trainer(commands, port, 0, line)
    twins, stranger = (
        [trainer(commands, port, 1, line) for _ in range(2)],
        trainer(commands, port, 2, f"{line} --batch 9"),
    )
    assert stranger.wait() == 2 and "batch is 128 on server 0, but 9 on worker 1" in stranger.output
    assert master.wait() == 1 and "workers 1, 2: it has not announced itself" in master.output
    assert sorted(twin.wait() for twin in twins) == [1, 2] and any("its rank is taken" in twin.output for twin in twins)
    alone = trainer(commands, port, 1, f"{line} --set patience=1")
    assert alone.wait() == 2 and f"cannot reach the master at 127.0.0.1:{port}" in alone.output


@pytest.mark.parametrize(
    ("flag", "names"),
    [
        ("dataset", "mnist fmnist cifar10 cifar100 tinyimagenet mnistnoisy cifar10noisy tinyimagenetnoisy"),
        ("gar", "average median krum bulyan trmean phocas meamed aksel brute condense flag"),
        ("attack", "random reverse drop lie empire"),
        ("loss", "nll cross-entropy"),
        ("optimizer", "sgd adam adamw rmsprop adagrad"),
        ("model", "convnet simplenet cifarnet cnn resnet18 resnet34 resnet50 resnet152 wide_resnet50_2 vgg11 vgg13"),
        ("model", "vgg16 vgg19 inception densenet121 googlenet mobilenetv2 shufflenetv2 efficientnetb0"),
    ],
)
def test_the_old_names_are_known(flag, names):
    for name in names.split():
        check_built_in(load_config(translate(flags(f"--num_workers 7 --fw 1 --{flag} {name}"))))
    with pytest.raises(QuorumError, match="there is no"):
        check_built_in(load_config(translate(flags(f"--num_workers 7 --fw 1 --{flag} unheard"))))


def test_the_defaults_and_the_translation(tmp_path):
    assert str(csv_path(flags(), 0.1)) == "average_1_0_random_convnet_cifar10_none_none_128_0.1_1_0_1001.csv"
    assert (
        csv_path(flags("--lambda 1 --savedir x"), 1).name
        == "xaverage_1_0_random_convnet_cifar10_none_none_128_1.0_1_1.0_1001.csv"
    )
    assert (flags("--bench False").bench, flags("--log True").log) == (False, True)
    assert (
        translate(flags("--gar krum"))["rule"] == {"name": "multi_krum"} and translate(flags())["worker_momentum"] == 0
    )
    assert translate(flags("--gar flag --lambda_ 2"))["rule"] == {"name": "flag", "r": 1, "lambda": 2, "iterations": 1}
    faulty = flags(
        f"--num_workers 3 --fw 1 --augmenteddataset mnistnoisy --augmentedfolder half --data_root {tmp_path}"
    )
    assert translate(faulty)["attack"] == {"name": "lotka_volterra", "share": 0.5}
    (tmp_path / "MNISTnoisy/half").mkdir(parents=True)
    assert translate(faulty)["attack"] == {"name": "lotka_volterra", "folder": tmp_path / "MNISTnoisy/half"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num_workers 4 --fw 2", "2 fw < num_workers"),
        ("--num_ps 2 --fps 1", "2 fps < num_ps"),
        ("--rank 2", "from 0 to 1"),
        ("--model senet18", "nearest is --model resnet18.\n.*file.py"),
        ("--opt_args {lr:1}", "Give JSON"),
    ],
)
def test_bad_flags_are_one_message(line, message):
    script = Path(__file__).parents[2] / "trainer.py"
    result = subprocess.run(
        [sys.executable, script, "--master", "127.0.0.1", *line.split()], capture_output=True, text=True
    )
    assert result.returncode == 2 and re.match(f"error: .*{message}", result.stderr)
