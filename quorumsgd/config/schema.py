"""Every key of a config, with its type, default and meaning. docs/reference/config.md is written from this file."""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from quorumsgd.config.cluster import AddressField, Cluster
from quorumsgd.config.plugin import Plugin, read_chain, read_list, read_one_or_several, read_plugin
from quorumsgd.config.values import Audit, Real, Section, TargetScale, Whole, read_audit
from quorumsgd.errors import InputError, check_format, shown, suggest
from quorumsgd.registry import METHODS
from quorumsgd.registry.options import invalid

FORMAT = 2  # raise it when a default changes, and note the old one in record/migrations.py
MOST_WORKERS = 10_000
Options = TypeVar("Options")


class KeyTrait(Enum):
    SHARED = "a worker's reply depends on it, so all processes must agree"
    FREE = "a resume may change it; the schedule and the device are compared by their effect instead"


SHARED, FREE = KeyTrait.SHARED, KeyTrait.FREE


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _device(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"auto|cpu|cuda(:\d{1,4})?", name := _folded(value)):
        raise ValueError("should be auto, cpu, cuda or a name like cuda:1")
    return str(name)


def _audit(value: Any) -> Audit | str | None:
    """An empty value is the default, so that no slip turns the audits off."""
    value = read_audit("auto" if value is None else _folded(value))
    return Audit.model_validate(value) if isinstance(value, dict) else value


def _audit_as_data(audit: Audit | str | None) -> Any:
    return audit.model_dump() if isinstance(audit, Audit) else audit or False


def _reading(read: Callable[[Any, str, str | None], Any]) -> PlainValidator:
    def validate(value: Any, info: ValidationInfo) -> Any:
        key = info.field_name or ""
        return read(value, key, default_name(key))

    return PlainValidator(validate)


def _chain_as_data(chain: tuple[Plugin, ...]) -> Any:
    if len(chain) == 1:
        return chain[0].as_data()
    if any(stage.options or ":" in stage.name for stage in chain):
        return [stage.as_data() for stage in chain]
    return "+".join(stage.name for stage in chain)


def _as_data(plugins: Plugin | tuple[Plugin, ...]) -> Any:
    return plugins.as_data() if isinstance(plugins, Plugin) else [each.as_data() for each in plugins]


Folded = BeforeValidator(_folded)
OnePlugin = Annotated[Plugin, _reading(read_plugin), PlainSerializer(_as_data)]
OneOrSeveral = Annotated[Plugin | tuple[Plugin, ...], _reading(read_one_or_several), PlainSerializer(_as_data)]
RuleChain = Annotated[tuple[Plugin, ...], _reading(read_chain), PlainSerializer(_chain_as_data)]
Plugins = Annotated[tuple[Plugin, ...], _reading(read_list), PlainSerializer(_as_data)]
A_WEEK = 7 * 24 * 3600
CLUSTER_PATIENCE = 600.0


class Config(Section):
    """The settings of one job, which cannot be changed once they are made.

    `run` and `join` also take a plain dict or a YAML file. Make a `Config` to have a misspelt key or a bad value
    reported at once.

    Args:
        keys: Any of the [config keys](config.md#keys). Every key has a default, and becomes an attribute.

    Raises:
        QuorumError: A key is unknown, or its value is not valid.

    Example:
        config = quorumsgd.Config(workers=9, f=2, rule="median")
    """

    model_config = ConfigDict(validate_default=True)

    format: Annotated[Whole, FREE] = Field(
        FORMAT,
        ge=1,
        description="The version of the config format. A key that you leave out gets the default of that version.",
    )
    seed: Annotated[Whole, SHARED] = Field(
        1, ge=0, description="The seed from which all of the run's random numbers derive."
    )
    steps: Annotated[Whole, FREE] = Field(200, ge=1, le=10**15, description="How many times the model is updated.")
    epochs: Annotated[Real | None, FREE] = Field(
        None,
        gt=0,
        le=10**6,
        description="How many passes the workers together make over the training data. Set this or `steps`, not both.",
    )
    workers: Annotated[Whole, SHARED] = Field(
        7, ge=1, le=MOST_WORKERS, description="How many workers the job has, including any attackers."
    )
    f: Whole = Field(
        0,
        ge=0,
        description="How many faulty workers to tolerate. A robust rule generally needs `f` to be under half of the "
        "workers. The verified mean allows all but one.",
    )
    round_f: Whole | None = Field(
        None,
        ge=0,
        description="The f that the rule gets when each round draws only some of the workers. If unset, it is `f` "
        "when enough workers are drawn for that, and otherwise follows from [the odds of the "
        "draw](cross-device.md#the-f-of-a-round).",
    )
    attackers: Whole | None = Field(
        None,
        ge=0,
        description="How many workers run `attack`, counted from rank 0. If unset, it is `f`, or 0 when there is no "
        "attack.",
    )
    rule: RuleChain = Field(
        (Plugin("auto"),),
        description="How the server combines the workers' updates: a [rule](catalogue.md#rules), or a chain that ends "
        "in one. `auto` is the plain mean when `f` is 0. Otherwise it is the [verified "
        "mean](defences.md#the-verified-mean), or [a vote](defences.md#two-models-and-a-vote) if the workers' results "
        "cannot be recomputed.",
    )
    audit: Annotated[Audit | Literal["auto"] | None, PlainValidator(_audit), PlainSerializer(_audit_as_data)] = Field(
        "auto",
        description="Whether the workers' replies are [recomputed and compared](defences.md#the-verified-mean). "
        "`auto` does so under `rule: auto`. `false` never does, and treats the data as private. A number says how "
        "many replies to recompute in each round. The long form is `{replies: 1, tolerance: 0.01, by: auto}`, where a "
        "higher [`tolerance`](defences.md#rounding) lets larger errors and lies pass.",
    )
    attack: OneOrSeveral = Field(
        Plugin("none"),
        description="The [attack](catalogue.md#gradient-attacks) that the attackers run. Its options [`start`, `stop` "
        "and `every`](grids.md#when-and-who) say when. For several attacks at once, give a list in which each has a "
        "`count` of attackers.",
    )
    method: Annotated[OnePlugin, SHARED] = Field(
        Plugin("sgd"), description="The [training method](methods.md). Some methods change the defaults of other keys."
    )
    model: Annotated[OnePlugin, SHARED] = Field(
        Plugin("mlp"), description="The model: a [built-in one](#models) or [your own](extending.md)."
    )
    loss: Annotated[OnePlugin, SHARED] = Field(
        Plugin("cross_entropy"), description="The loss: a [built-in one](#losses) or your own."
    )
    data: Annotated[OnePlugin, SHARED] = Field(
        Plugin("digits"),
        description="The data: a [built-in data set](#datasets), [your files](data.md) or your own code.",
    )
    split: Annotated[OnePlugin, SHARED] = Field(
        Plugin("iid"), description="How the training data is [divided](#splits) into the workers' shares."
    )
    balance_classes: Annotated[bool, SHARED] = Field(
        False,
        description="Whether each worker draws [batches with balanced classes](defences.md#balanced-classes), and "
        "adjusts its logits to match.",
    )
    weigh_sites: Annotated[Literal["equal", "size"], Folded, SHARED] = Field(
        "equal",
        description="With `size`, the plain mean [weighs each worker](data.md#sites-of-unequal-size) by its number of "
        "samples. With `equal`, all workers count alike.",
    )
    validation: Annotated[Real, SHARED] = Field(
        0.0,
        ge=0,
        lt=1,
        description="The fraction of the training data to hold out. It is not trained on, and each evaluation scores "
        "it too.",
    )
    batch: Annotated[Whole, SHARED] = Field(
        32, ge=1, le=2**20, description="How many samples are in one worker's batch."
    )
    scale_targets: Annotated[Literal["auto"] | bool | TargetScale, SHARED] = Field(
        "auto",
        description="Whether the model's last layer learns a regression's targets in [standardised "
        "units](training.md#regression-targets). `auto` does so when the targets are very large or very small.",
    )
    accumulate: Annotated[Whole, SHARED] = Field(
        1, ge=1, le=2**16, description="How many batches a worker computes in one step. It averages their gradients."
    )
    worker_momentum: Annotated[Real | None, SHARED] = Field(
        None,
        ge=0,
        lt=1,
        description="The beta of each worker's momentum. In place of its gradient g, a worker sends m = beta * m + (1 "
        "- beta) * g, where m starts at 0. If unset, beta is 0.9, or 0 when the optimizer has a momentum of its own.",
    )
    optimizer: OnePlugin = Field(
        Plugin("auto"),
        description="An optimizer of `torch.optim`, with its arguments and [`no_decay`](training.md). `auto` is `sgd` "
        "with `lr: 0.1`, or `adamw` for a [pretrained model](training.md#length-optimizer-and-schedule).",
    )
    clip_grad_norm: Real | None = Field(
        None,
        gt=0,
        description="A gradient with a greater norm is scaled down to this norm before the optimizer gets it.",
    )
    schedule: Annotated[OnePlugin, FREE] = Field(
        Plugin("constant"),
        description="The [schedule](#schedules) by which the learning rate changes from step to step.",
    )
    start_from: Path | None = Field(
        None, description="A safetensors file with the `state_dict` from which training starts."
    )
    device: Annotated[str, PlainValidator(_device), FREE] = Field(
        "auto",
        description="Where to compute: `auto`, `cpu`, `cuda` or a name such as `cuda:1`. With `auto` and `cuda`, the "
        "workers are assigned to the GPUs in turn.",
    )
    precision: Annotated[Literal["float32", "bfloat16", "float16"], Folded, SHARED] = Field(
        "float32", description="With `bfloat16` or `float16`, gradients are computed under autocast."
    )
    threads: Whole = Field(
        1,
        ge=1,
        le=1024,
        description="How many threads torch uses in each process. The number changes the rounding, and so the exact "
        "result.",
    )
    loaders: Annotated[Whole | None, FREE] = Field(
        None,
        ge=0,
        le=64,
        description="How many processes prepare each worker's next batches. If unset, it [depends on the data and the "
        "device](gpus.md#loading).",
    )
    compile: bool = Field(
        False, description="Whether gradients are computed through `torch.compile`, which changes the rounding."
    )
    deterministic: bool = Field(
        False,
        description="Whether a GPU uses only algorithms that [repeat bit for bit](gpus.md#bit-for-bit). This turns "
        "TF32 off.",
    )
    transport: Annotated[Literal["rpc", "grpc", "inprocess"], Folded, FREE] = Field(
        "rpc",
        description="How the server reaches the workers. `rpc` and [`grpc`](security.md#which-transport) start a "
        "process for each server and each worker. `inprocess` runs them all in one process. If your torch has no RPC, "
        "the default is `grpc`.",
    )
    isolate: Annotated[bool | None, FREE] = Field(
        None,
        description="Whether a server under `rpc` talks to each peer through a separate [gateway "
        "process](security.md#gateways). If unset, it does so on a cluster.",
    )
    batched: bool = Field(
        False,
        description="Whether all workers' gradients are computed in one call. This needs `transport: inprocess`, and "
        "changes the rounding.",
    )
    wire: Annotated[Literal["float32", "bfloat16"], Folded, SHARED] = Field(
        "float32",
        description="The dtype in which parameters and updates are sent. `bfloat16` rounds them, and halves the "
        "traffic.",
    )
    compress: Annotated[OnePlugin, SHARED] = Field(
        Plugin("none"),
        description="The [codec](#codecs) that compresses the model and the updates, for [slow links](slow-links.md).",
    )
    deadline: Annotated[Real, FREE] = Field(
        30.0,
        gt=0,
        le=A_WEEK,
        description="How many seconds a round waits for a worker to reply, or to say that it is [still "
        "computing](faults.md#slow-workers).",
    )
    quorum: Annotated[Whole | None, FREE] = Field(
        None,
        ge=1,
        description="The fewest valid replies with which the server makes a step. If unset, it is `workers` - `f`.",
    )
    min_f: Annotated[Whole | None, FREE] = Field(
        None,
        ge=0,
        description="When workers are absent, the server may give the rule [a lower "
        "f](faults.md#which-f-the-rule-gets), down to this value. If that is not enough, the round waits. If unset, "
        "it is `f`.",
    )
    grace: Annotated[Real | None, FREE] = Field(
        None,
        ge=1,
        description="Once a round has its quorum, it waits for the other workers only until this many times the "
        "median reply's time has passed.",
    )
    patience: Annotated[Real, FREE] = Field(
        60.0,
        gt=0,
        le=A_WEEK,
        description="How many seconds a server waits for a quorum, and a worker for a server, before it gives up. A "
        "server waits longer while a missing worker is [starting or computing](faults.md#slow-workers). On a cluster "
        "the default is 600.",
    )
    eval_every: Annotated[Whole, FREE] = Field(
        100, ge=0, description="How many steps lie between evaluations. With 0, the model is evaluated only at the end."
    )
    eval_batch: Annotated[Whole | None, FREE] = Field(
        None, ge=1, le=2**20, description="How many samples are in a batch of an evaluation. If unset, it is `batch`."
    )
    metrics: Annotated[Plugins, FREE] = Field(
        (), description="Further [scores](#metrics) to compute at each evaluation."
    )
    keep_best: Annotated[str | None, FREE] = Field(
        None,
        description="The name of a score, such as `validation_accuracy`. The model that does best on it is kept as "
        "`best.safetensors`.",
    )
    early_stop: Annotated[Whole | None, FREE] = Field(
        None,
        ge=1,
        description="The run ends after this many evaluations in which the `keep_best` score has not improved.",
    )
    callbacks: Annotated[Plugins, FREE] = Field(
        (), description="The [callbacks](training.md#callbacks) that follow the run, such as `mlflow` or your own."
    )
    checkpoint_every: Annotated[Whole, FREE] = Field(
        100, ge=0, description="How many steps lie between checkpoints. With 0, one is saved only at the end."
    )
    tensorboard: Annotated[bool, FREE] = Field(
        False, description="Whether to write the metrics to `tensorboard/` in the run's folder too."
    )
    prometheus: Annotated[AddressField | None, FREE] = Field(
        None,
        description="The `host:port` at which server 0 serves metrics for Prometheus. Any other server adds its rank "
        "to the port.",
    )
    shards: Annotated[Whole, SHARED, FREE] = Field(
        1,
        ge=1,
        le=100,
        description="How many processes [divide the server's work](shards.md). Each handles a part of the model.",
    )
    servers: Annotated[Whole, SHARED] = Field(
        1, ge=1, le=100, description="How many servers the job has. Each holds the whole model."
    )
    f_servers: Annotated[Whole, SHARED] = Field(0, ge=0, description="How many faulty servers to tolerate.")
    server_attack: OnePlugin = Field(
        Plugin("none"),
        description="The [attack](#server-attacks) that the `f_servers` servers with the highest ranks run.",
    )
    model_rule: Annotated[RuleChain, SHARED] = Field(
        (Plugin("median"),), description="The rule that merges the models of several servers."
    )
    agree_every: Whole = Field(1, ge=1, description="How many steps lie between two merges of the servers' models.")
    cluster: Annotated[Cluster | None, FREE] = Field(
        None,
        description="The addresses of a job [on several machines](deploy.md). Give `servers` and `workers`, each a "
        "list of `host:port` in order of rank. Or give only `master`, the address at which all others announce "
        "themselves to server 0.",
    )
    interface: Annotated[str | None, FREE] = Field(
        None, description="The network interface on which a cluster's processes listen."
    )
    keys: Annotated[Path | None, FREE] = Field(
        None, description="The folder that `quorumsgd keys` has written, or this process's own file from it."
    )
    insecure: Annotated[bool, FREE] = Field(
        False, description="Whether `rpc` may go beyond loopback without keys, and so without encryption."
    )

    _folders: tuple[Path, ...] = PrivateAttr(())

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**_with_method_defaults(keys))
        except ValidationError as error:
            raise _worded(error) from None
        if self.epochs is not None and "steps" in keys:
            raise InputError(f"the config has both steps={self.steps} and epochs={self.epochs:g}. Remove one.")
        if self.cluster is not None and "patience" not in keys:  # nothing is heard of a process until it has started
            vars(self)["patience"] = CLUSTER_PATIENCE

    @property
    def attacks(self) -> tuple[Plugin, ...]:
        return (self.attack,) if isinstance(self.attack, Plugin) else self.attack

    @property
    def attack_name(self) -> str:
        return "+".join(attack.name for attack in self.attacks)

    @property
    def rule_f(self) -> int:
        return self.f if self.round_f is None else self.round_f

    @property
    def server_processes(self) -> int:
        """Replicas or shards, since a job cannot have both. Either is started as a `server` with its rank."""
        return self.servers * self.shards

    def key_that_counts(self, role: str) -> str:
        """Return the key that says how many `servers` or `workers` are started."""
        return "shards" if role == "servers" and self.shards > 1 else role

    @property
    def copies_needed(self) -> int:
        """How many servers' copies of a model a merge needs."""
        return max(self.servers - self.f_servers, 2 * self.f_servers + 1)

    def options(self, kind: type[Options]) -> Options:
        """Return the options of one part: a dataclass whose fields are named after keys or properties."""
        return kind(**{name: getattr(self, name) for name in kind.__annotations__})

    @property
    def has_default_rule(self) -> bool:
        """`auto` with options is the rule that has them."""
        return len(self.rule) == 1 and self.rule[0].is_named("auto") and not self.rule[0].options

    @property
    def pools_shards(self) -> bool:
        """Whether any worker computes any shard's task. Until `prepare` has seen the job, whether it may."""
        return self.has_default_rule and self.audit is not None

    @property
    def votes(self) -> bool:
        """Whether the sites vote between a plain and a guarded model. Until `prepare` has seen the job, they may."""
        return self.has_default_rule and self.audit is None and self.f > 0

    @property
    def audits(self) -> Audit | None:
        """The audit's options, if there is one. `prepare` turns `auto` into them where it applies."""
        return self.audit if isinstance(self.audit, Audit) else None

    @property
    def has_stateless_workers(self) -> bool:
        """Whether a result must follow from its task alone, so that another process can compute it."""
        return self.pools_shards or self.audits is not None

    @property
    def allows_tf32(self) -> bool:
        """It keeps only 10 bits, so an audit on other hardware would not find a float32 gradient again."""
        return not (self.deterministic or self.audits)

    @field_validator("format")
    @classmethod
    def _known_format(cls, version: int) -> int:
        check_format("the config", version, FORMAT)
        return version


class Resolved(Config):
    """A config whose keys have been checked against each other, with none left unset."""

    attackers: int
    quorum: int
    min_f: int
    worker_momentum: float  # once `prepare` has seen the optimizer


def keys_that_are(trait: KeyTrait) -> list[str]:
    return [key for key, field in Config.model_fields.items() if trait in field.metadata]


def _with_method_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """Fill in the method's own defaults. Options without a name go to its default plug-in."""
    name = read_plugin(keys.get("method", "sgd"), "method", "sgd").name
    if name == "sgd" or ":" in name:  # finding a method imports torch
        return keys
    defaults = getattr(METHODS.find(name, "method").factory, "defaults", {})
    unnamed = {
        key: {**defaults[key], **value}
        for key, value in keys.items()
        if isinstance(value, Mapping) and "name" not in value and isinstance(defaults.get(key), Mapping)
    }
    return {**defaults, **keys, **unnamed}


def default_name(key: str) -> str | None:
    """Return the name of a key's default plug-in, or None if the key holds no plug-in."""
    default = Config.model_fields[key].default if key in Config.model_fields else None
    default = default[0] if isinstance(default, tuple) and default else default
    return default.name if isinstance(default, Plugin) else None


# Keys that people write at the top level, and where they belong.
_ELSEWHERE = {"lr": "optimizer.lr", "learning_rate": "optimizer.lr", "dataset": "data", "aggregator": "rule"}


def _worded(error: ValidationError) -> InputError:
    problem = error.errors()[0]
    if isinstance(own := problem.get("ctx", {}).get("error"), InputError):
        return own
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return invalid(key, problem["input"], [problem])
    parts: dict[str | int, type[Section]] = {"cluster": Cluster, "audit": Audit}
    known = (parts.get(problem["loc"][0], Config) if len(problem["loc"]) > 1 else Config).model_fields
    advice = f"Did you mean {_ELSEWHERE[key]}?" if key in _ELSEWHERE else suggest(problem["loc"][-1], known)
    return InputError(f"there is no config key {shown(key)}. {advice}")
