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
    """One experiment. It takes the keys of a config file as keyword arguments, and every key has a default."""

    model_config = ConfigDict(validate_default=True)

    format: Annotated[Whole, FREE] = Field(
        FORMAT, ge=1, description="The version of the config format. Keys that are unset have that version's defaults."
    )
    seed: Annotated[Whole, SHARED] = Field(1, ge=0, description="Every random stream derives from it.")
    steps: Annotated[Whole, FREE] = Field(200, ge=1, le=10**15, description="How many updates to make.")
    epochs: Annotated[Real | None, FREE] = Field(
        None, gt=0, le=10**6, description="In place of `steps`: how often all workers together go through the data."
    )
    workers: Annotated[Whole, SHARED] = Field(
        7, ge=1, le=MOST_WORKERS, description="How many workers there are, attackers included."
    )
    f: Whole = Field(
        0, ge=0, description="How many Byzantine workers to tolerate: under half for a rule, all but one if verified."
    )
    round_f: Whole | None = Field(
        None,
        ge=0,
        description="The rule's f where each round draws some of the workers. "
        "Unset: `f` if they can carry it, or else [from the odds of the draw](cross-device.md#the-f-of-a-round).",
    )
    attackers: Whole | None = Field(
        None, ge=0, description="How many workers really attack, from rank 0 up. Unset: `f`, or 0 with no attack."
    )
    rule: RuleChain = Field(
        (Plugin("auto"),),
        description="The rule, or a chain that ends in one. `auto` is the plain mean for f = 0, and else the "
        "[verified mean](defences.md#the-verified-mean), or [a vote](defences.md#two-models-and-a-vote) "
        "where the work cannot be repeated.",
    )
    audit: Annotated[Audit | Literal["auto"] | None, PlainValidator(_audit), PlainSerializer(_audit_as_data)] = Field(
        "auto",
        description="`auto` [audits](defences.md#the-verified-mean) under `rule: auto`, and `false` treats the data as "
        "private. Or how many replies to recompute each round, or `{replies: 1, tolerance: 0.01, by: auto}`. "
        "A higher [`tolerance`](defences.md#rounding) lets lies of that size pass.",
    )
    attack: OneOrSeveral = Field(
        Plugin("none"),
        description="What the attackers do, [with `start`, `stop` and `every`](grids.md#when-and-who), "
        "or a list of attacks, each with its `count`.",
    )
    method: Annotated[OnePlugin, SHARED] = Field(
        Plugin("sgd"), description="The [training method](methods.md). Some change other defaults."
    )
    model: Annotated[OnePlugin, SHARED] = Field(Plugin("mlp"), description="The model.")
    loss: Annotated[OnePlugin, SHARED] = Field(Plugin("cross_entropy"), description="The loss.")
    data: Annotated[OnePlugin, SHARED] = Field(Plugin("digits"), description="The data set.")
    split: Annotated[OnePlugin, SHARED] = Field(
        Plugin("iid"), description="How the training data is dealt to the workers."
    )
    balance_classes: Annotated[bool, SHARED] = Field(
        False, description="Workers draw [balanced batches](defences.md#balanced-classes) and adjust their logits."
    )
    weigh_sites: Annotated[Literal["equal", "size"], Folded, SHARED] = Field(
        "equal",
        description="`size` has the plain mean [weigh workers](data.md#sites-of-unequal-size) by their samples.",
    )
    validation: Annotated[Real, SHARED] = Field(
        0.0, ge=0, lt=1, description="The share of the training data that is not trained on, and is evaluated too."
    )
    batch: Annotated[Whole, SHARED] = Field(32, ge=1, le=2**20, description="Samples in one worker's batch.")
    scale_targets: Annotated[Literal["auto"] | bool | TargetScale, SHARED] = Field(
        "auto",
        description="Whether the model's last layer works in [units of the targets' spread]"
        "(training.md#regression-targets). `auto` does so for very large or small regression targets.",
    )
    accumulate: Annotated[Whole, SHARED] = Field(
        1, ge=1, le=2**16, description="Batches whose gradients a worker averages in one step."
    )
    worker_momentum: Annotated[Real | None, SHARED] = Field(
        None,
        ge=0,
        lt=1,
        description="beta in m = beta * m + (1 - beta) * g. A worker sends m, which starts at 0. "
        "Unset: 0.9, or 0 if the optimizer has a momentum of its own.",
    )
    optimizer: OnePlugin = Field(
        Plugin("auto"),
        description="One of `torch.optim`, with its arguments and [`no_decay`](training.md). `auto` is `sgd`, which "
        "has `lr: 0.1`, or for a [pretrained model](training.md#length-optimizer-and-schedule) `adamw`.",
    )
    clip_grad_norm: Real | None = Field(None, gt=0, description="The longest gradient that the optimizer gets.")
    schedule: Annotated[OnePlugin, FREE] = Field(
        Plugin("constant"), description="How the learning rate changes with the step."
    )
    start_from: Path | None = Field(None, description="A safetensors file with the model's initial `state_dict`.")
    device: Annotated[str, PlainValidator(_device), FREE] = Field(
        "auto", description="`auto`, `cpu`, `cuda` or `cuda:1`. With `auto` and `cuda`, workers take the GPUs in turn."
    )
    precision: Annotated[Literal["float32", "bfloat16", "float16"], Folded, SHARED] = Field(
        "float32", description="`bfloat16` or `float16` computes gradients under autocast."
    )
    threads: Whole = Field(
        1, ge=1, le=1024, description="Torch threads in each process. It changes rounding, so it is part of the config."
    )
    loaders: Annotated[Whole | None, FREE] = Field(
        None,
        ge=0,
        le=64,
        description="Processes that prepare each worker's next batches. Unset: [by data and device](gpus.md#loading).",
    )
    compile: bool = Field(False, description="Compute gradients through `torch.compile`. It changes rounding.")
    deterministic: bool = Field(
        False, description="Use only algorithms that [repeat bit for bit](gpus.md#bit-for-bit) on a GPU, and no TF32."
    )
    transport: Annotated[Literal["rpc", "grpc", "inprocess"], Folded, FREE] = Field(
        "rpc",
        description="`rpc` and [`grpc`](security.md#which-transport) start a process for each server and worker; "
        "`inprocess` runs them all in one. On a torch without RPC the default is `grpc`.",
    )
    isolate: Annotated[bool | None, FREE] = Field(
        None,
        description="With `rpc`, a server has a [gateway](security.md#gateways) for each peer. Unset: on a cluster.",
    )
    batched: bool = Field(
        False, description="With `inprocess`, compute all workers' gradients in one call. It changes rounding."
    )
    wire: Annotated[Literal["float32", "bfloat16"], Folded, SHARED] = Field(
        "float32", description="`bfloat16` rounds the parameters and gradients that travel, and halves the traffic."
    )
    compress: Annotated[OnePlugin, SHARED] = Field(
        Plugin("none"), description="The [codec](#codecs) for the model and the rows on [slow links](slow-links.md)."
    )
    deadline: Annotated[Real, FREE] = Field(
        30.0,
        gt=0,
        le=A_WEEK,
        description="Seconds that a round waits for a reply, or for word that a worker is "
        "[still computing](faults.md#slow-workers).",
    )
    quorum: Annotated[Whole | None, FREE] = Field(
        None, ge=1, description="The fewest valid replies for an update. Unset: workers - f."
    )
    min_f: Annotated[Whole | None, FREE] = Field(
        None,
        ge=0,
        description="Absent workers never give the rule [a lower f](faults.md#which-f-the-rule-gets) than this; "
        "the round waits. Unset: `f`.",
    )
    grace: Annotated[Real | None, FREE] = Field(
        None, ge=1, description="With a quorum in hand, wait at most this many times the median reply's time."
    )
    patience: Annotated[Real, FREE] = Field(
        60.0,
        gt=0,
        le=A_WEEK,
        description="Seconds that a server waits for a quorum while no missing worker is "
        "[starting or computing](faults.md#slow-workers), and a worker for a server. On a cluster the default is 600.",
    )
    eval_every: Annotated[Whole, FREE] = Field(
        100, ge=0, description="Steps between evaluations; 0 evaluates only at the end."
    )
    eval_batch: Annotated[Whole | None, FREE] = Field(
        None, ge=1, le=2**20, description="Samples in a batch of an evaluation. Unset: `batch`."
    )
    metrics: Annotated[Plugins, FREE] = Field((), description="More [scores](#metrics) for each evaluation.")
    keep_best: Annotated[str | None, FREE] = Field(
        None, description="The score by which a model becomes `best.safetensors`, such as `validation_accuracy`."
    )
    early_stop: Annotated[Whole | None, FREE] = Field(
        None, ge=1, description="End the run after this many evaluations without a better `keep_best` score."
    )
    callbacks: Annotated[Plugins, FREE] = Field((), description="[Who follows](training.md#callbacks) the run.")
    checkpoint_every: Annotated[Whole, FREE] = Field(
        100, ge=0, description="Steps between checkpoints; 0 saves only at the end."
    )
    tensorboard: Annotated[bool, FREE] = Field(
        False, description="Also write the metrics to `tensorboard/` in the run's folder."
    )
    prometheus: Annotated[AddressField | None, FREE] = Field(
        None, description="The `host:port` at which server 0 serves Prometheus metrics. Server I adds I to the port."
    )
    shards: Annotated[Whole, SHARED, FREE] = Field(
        1,
        ge=1,
        le=100,
        description="Processes that [share the server's work](shards.md), each for a part of the model.",
    )
    servers: Annotated[Whole, SHARED] = Field(
        1, ge=1, le=100, description="How many servers there are, each with the whole model."
    )
    f_servers: Annotated[Whole, SHARED] = Field(0, ge=0, description="How many servers may be Byzantine.")
    server_attack: OnePlugin = Field(Plugin("none"), description="What the `f_servers` highest servers do.")
    model_rule: Annotated[RuleChain, SHARED] = Field(
        (Plugin("median"),), description="The rule that merges several servers' models."
    )
    agree_every: Whole = Field(1, ge=1, description="Steps between two merges of the servers' models.")
    cluster: Annotated[Cluster | None, FREE] = Field(
        None, description="`servers` and `workers`, each a list of `host:port` by rank, or just `master`."
    )
    interface: Annotated[str | None, FREE] = Field(
        None, description="The network interface that a cluster's processes listen on."
    )
    keys: Annotated[Path | None, FREE] = Field(
        None, description="The folder that `quorumsgd keys` wrote, or this process's file."
    )
    insecure: Annotated[bool, FREE] = Field(
        False, description="Allow `rpc` beyond loopback without keys, and so without encryption."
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
