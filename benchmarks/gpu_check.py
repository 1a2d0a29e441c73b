"""Checks the CUDA path in a few minutes, with no network, and prints a table for the docs.

Without a GPU the same checks run on the stand-in of the tests, at smaller sizes. Whatever needs a package is imported
late, so that the missing ones can be named first.
"""

import configparser
import csv
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from quorumsgd.launch.environment import ENVIRONMENT

ROOT = Path(__file__).parents[1]
N, F = 15, 3
MOST_READS = {"median": 3, "krum": 3, "scaled_caf": 8}
MOST_STEP_RATIO = 1.05


@dataclass(frozen=True)
class Scale:
    resnet: dict[str, Any]  # changes to examples/resnet18.yaml
    timed: dict[str, Any]  # further changes, for timing steps
    verified: dict[str, Any]  # further changes, for the verified mean
    turns: int  # steps that are timed for each rule
    grid_steps: int
    d: int
    judges_speed: bool


ON_A_GPU = Scale(
    resnet={"model": {"name": "resnet18", "resize": 32}},
    timed={},
    verified={},
    turns=20,
    grid_steps=100,
    d=25_000_000,
    judges_speed=True,
)
ON_THE_STAND_IN = Scale(
    resnet={"workers": 3, "batch": 4, "steps": 2},
    timed={"model": {"name": "mlp"}, "workers": 5},
    verified={"model": {"name": "mlp"}, "steps": 14},
    turns=2,
    grid_steps=30,
    d=100_000,
    judges_speed=False,
)


@dataclass(frozen=True)
class Finding:
    what: str
    measured: str
    failure: str | None = None


def timing(what: str, value: float, most: float, scale: Scale) -> Finding:
    too_slow = scale.judges_speed and not value <= most
    return Finding(what, f"{value:.2f}", f"it is {value:.3f}, and should be at most {most:g}" if too_slow else None)


@contextmanager
def cuda_tests() -> Iterator[Callable[[], list[Finding]]]:
    """Start them in the background. The function that this gives waits for their result."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--color=no", "tests/cuda"]
    if importlib.util.find_spec("xdist") and len(os.sched_getaffinity(0)) >= 8:
        command += ["-n", "4"]
    with tempfile.TemporaryFile("w+") as log:
        tests = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)

        def result() -> list[Finding]:
            status = tests.wait()
            log.seek(0)
            output = log.read().strip()
            return [Finding("the CUDA tests", output.rpartition("\n")[2], output if status else None)]

        try:
            yield result
        finally:
            tests.kill()
            tests.wait()


def resnet_job(scale: Scale) -> dict[str, Any]:
    from benchmarks.local_run import example

    return example("resnet18", data="digits", device="cuda", deadline=120, patience=240) | scale.resnet


def resume(scale: Scale) -> Iterator[Finding]:
    from benchmarks.local_run import LocalRun

    job = resnet_job(scale) | {"deterministic": True}
    steps = job["steps"]
    with LocalRun(job) as run:
        whole = run.summary()
    with LocalRun(job | {"steps": steps // 2}) as run:
        run.resume(steps)
        resumed = run.summary()
    replies = [worker["replies"] for worker in whole["workers"]]
    complete = whole["status"] == "finished" and replies == [steps] * job["workers"]
    yield Finding(
        f"ResNet-18 over RPC, {steps} steps, 1 of {job['workers']} workers attacking",
        f"{whole['status']}, accuracy {whole['accuracy']:.1%} on the digits",
        None if complete else f"it should finish with {steps} valid replies from each worker, and had {replies}",
    )
    same = resumed["model_sha256"] == whole["model_sha256"]
    yield Finding(
        f"the same with a resume at step {steps // 2}, `deterministic: true`",
        "the same model, bit for bit" if same else "another model",
        None if same else f"model_sha256 is {resumed['model_sha256']}, and {whole['model_sha256']} without a resume",
    )


def verified_mean(scale: Scale) -> Iterator[Finding]:
    from benchmarks.local_run import LocalRun

    job = resnet_job(scale) | {"rule": "auto", "deterministic": True} | scale.verified
    with LocalRun(job | {"f": 0, "attack": "none"}) as run:
        clean = run.summary()
    with LocalRun(job | {"attack": {"name": "sign_flip", "start": 2}}) as run:
        attacked = run.summary()
    banned = [worker["rank"] for worker in attacked["workers"] if worker["banned"] is not None]
    same = attacked["model_sha256"] == clean["model_sha256"]
    yield Finding(
        f"the verified mean over RPC, 1 of {job['workers']} workers lying from step 2",
        f"{'the clean model, bit for bit' if same else 'another model'}; {attacked['undone_steps']} steps undone",
        None if same and banned == [0] else f"it should ban worker 0 and end on the clean model, and banned {banned}",
    )


def protected_loops(has_gpu: bool) -> Iterator[Finding]:
    """NCCL takes one rank for each GPU. With fewer than three, the faults meet gloo ranks that share them."""
    import torch

    gpus = min(torch.cuda.device_count(), 6) if has_gpu else 0
    if gpus:
        kinds = ["ddp", *["fsdp"] * (gpus >= 2), *["hsdp"] * (gpus >= 4)]
        yield from _protected_on("nccl", gpus, kinds, "cuda")
    if gpus < 3:
        yield from _protected_on("gloo" if gpus else None, 5, ["ddp"], "cuda" if gpus else "cpu")
    else:
        yield from _trainers_over_nccl()


def _protected_on(backend: str | None, count: int, kinds: list[str], device: str) -> Iterator[Finding]:
    from tests.ddp.jobs import FAULTS, FAULTY, GRADIENT_FAULTS, trained
    from tests.ddp.ranks import gloo_ranks

    with tempfile.TemporaryDirectory() as folder, gloo_ranks(count, Path(folder), backend) as on_all:
        for kind in kinds:
            what, job = f"`protect` under {kind}, {count} {backend or 'gloo'} ranks", (40, device, int(count >= 3))
            (clean, plain, _), (_, weights, named) = (on_all(trained, kind, on, None, *job)[0] for on in (False, True))
            gap = float((weights - plain).abs().max())
            failure = None if gap < 1e-4 and not named else f"it should train the plain model, and has named {named}"
            yield Finding(what, f"the weights are {gap:.1g} off the plain ones", failure)
            for fault in (FAULTS if kind == "ddp" else GRADIENT_FAULTS) if count >= 3 else ():
                loss, _, named = on_all(trained, kind, True, fault, *job)[0]
                holds = loss < (1.02 if count >= 5 else 1.05) * clean and named == [FAULTY]  # fewer lose more samples
                measured = f"{loss / clean:.3f} times the clean loss, named {named}"
                yield Finding(f"{what}, of which one {fault}", measured, None if holds else measured)


def _trainers_over_nccl() -> Iterator[Finding]:
    from tests.ddp.ranks import gloo_ranks
    from tests.ddp.trainers import last_line

    for library, package in {"trainer": "transformers", "lightning": "lightning", "accelerate": "accelerate"}.items():
        what = f"`examples/protect/with_{library}.py` over NCCL"
        if not importlib.util.find_spec(package):
            yield Finding(what, f"not run, since {package} is missing")
            continue
        with tempfile.TemporaryDirectory() as folder, gloo_ranks(3, Path(folder), "nccl") as on_all:
            line = on_all(last_line, library, folder)[0]
        yield Finding(what, line, None if re.fullmatch(r"accuracy [89].%, suspects .1.", line) else line)


def batched_grid(scale: Scale) -> Iterator[Finding]:
    base = {"device": "cuda", "batched": True, "workers": N, "f": F, "steps": scale.grid_steps}
    base |= {"optimizer": {"lr": 0.3}, "checkpoint_every": 0}
    vary = {"rule": ["scaled_caf", "median", "average"], "attack": ["reverse", "alie"]}
    with tempfile.TemporaryDirectory() as scratch:
        grid, out = Path(scratch, "grid.yaml"), Path(scratch, "out")
        grid.write_text(json.dumps({"base": base, "vary": vary}))
        started = time.monotonic()
        command = [sys.executable, "-m", "quorumsgd", "bench", grid, "--out", out]
        bench = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        seconds = time.monotonic() - started
        if bench.returncode:
            raise RuntimeError(bench.stdout)
        cells = list(csv.DictReader((out / "results.csv").read_text().splitlines()))
    # Under attack the average may diverge. A robust rule must learn.
    accuracies = [float(cell["accuracy"] or 0) for cell in cells if cell["rule"] != "average"]
    sound = all(cell["status"] in ("finished", "diverged") for cell in cells) and min(accuracies) > 0.5
    yield Finding(
        f"a batched grid of {len(cells)} cells, {N} workers, {scale.grid_steps} steps",
        f"{seconds:.0f} s; the robust rules keep at least {min(accuracies):.1%}",
        None if sound else f"a cell failed, or a robust rule stayed under 50%: {cells}",
    )


def rule_timings(scale: Scale) -> Iterator[Finding]:
    from benchmarks.rules import in_reads, matrix, ours
    from quorumsgd.aggregators.kernels import kernels_for

    x = matrix(N, scale.d, F, "cuda")
    calls = {("quorumsgd", rule): ours(rule, x, F) for rule in MOST_READS}
    reads, read = in_reads(x, calls, turns=12)
    kernels = "Triton" if "Triton" in kernels_for(x.device).__name__ else "plain torch"
    yield Finding(f"one read of the matrix, n = {N}, d = {scale.d:,}", f"{read * 1e3:.2f} ms")
    for rule, most in MOST_READS.items():
        yield timing(f"`{rule}` in {kernels}, in reads", reads["quorumsgd", rule], most, scale)


def step_timings(scale: Scale) -> Iterator[Finding]:
    from benchmarks.large_model import step_seconds

    job = resnet_job(scale) | scale.timed
    seconds, _ = step_seconds(job, ["average", *MOST_READS], scale.turns)
    what = f"a step of `{job['model']['name']}` over RPC, {job['workers']} workers, with `average`"
    yield Finding(what, f"{seconds['average']:.3f} s")
    for rule in MOST_READS:
        yield timing(
            f"a step with `{rule}` / with `average`", seconds[rule] / seconds["average"], MOST_STEP_RATIO, scale
        )


def attempt(name: str, check: Callable[[], Any]) -> list[Finding]:
    """A check that raises has failed, and the others still run."""
    print(f"checking {name} ...", end=" ", file=sys.stderr, flush=True)
    started = time.monotonic()
    try:
        findings = list(check())
    except Exception:
        findings = [Finding(name, "it failed", traceback.format_exc())]
    print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
    return findings


def missing_packages() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    missing = []
    for requirement in [*setup["options"]["install_requires"].split(), "pytest"]:
        try:
            importlib.metadata.version(re.split(r"[<>=!~]", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            missing.append(requirement)
    return missing


def why_no_gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "Torch finds no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"A GPU is listed, but CUDA does not start ({str(error).splitlines()[0]})"
    return None


def check_all() -> int:
    import torch

    from benchmarks.table import Table
    from tests import stand_in

    started, absence = time.monotonic(), why_no_gpu()
    scale = ON_THE_STAND_IN if absence else ON_A_GPU
    note = (
        f"{absence}, so these checks use the stand-in, which computes on the CPU, at smaller sizes. "
        "Its timings tell nothing about a GPU, and no speed is judged."
    )
    if absence:
        print(note, file=sys.stderr)
    with cuda_tests() as tests_result, stand_in.switched_on() if absence else nullcontext():
        gpu = torch.cuda.get_device_name(0)
        findings = attempt("ResNet-18 with a resume", partial(resume, scale))
        findings += attempt("the verified mean", partial(verified_mean, scale))
        findings += attempt("a batched grid", partial(batched_grid, scale))
        findings += attempt("protected loops", partial(protected_loops, not absence))
        findings = attempt("the CUDA tests", tests_result) + findings  # the timings need the GPU to themselves
        findings += attempt("a step's speed", partial(step_timings, scale))
        findings += attempt("the rules' speed", partial(rule_timings, scale))
    failed = [finding for finding in findings if finding.failure]
    for finding in failed:
        print(f"\nFAILED: {finding.what}: {finding.failure}", file=sys.stderr, flush=True)
    table = Table("check", "measured", gpu=gpu)
    for finding in findings:
        table.row(finding.what, finding.measured)
    verdict = f"Failed: {'; '.join(finding.what for finding in failed)}." if failed else "Every check passed."
    print(f"\n{verdict} It took {time.monotonic() - started:.0f} s, on Python {platform.python_version()}.")
    if absence:
        print(note)
    return 1 if failed else 0


def main() -> int:
    if missing := missing_packages():
        quoted = " ".join(f"'{requirement}'" for requirement in missing)
        print(
            f"error: {sys.executable} lacks {', '.join(missing)}.\n"
            f"Run: {sys.executable} -m pip install {quoted}\nOr name another Python: make gpu-check PYTHON=...",
            file=sys.stderr,
        )
        return 2
    os.environ.update(ENVIRONMENT | dict(os.environ))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return check_all()


if __name__ == "__main__":
    raise SystemExit(main())
