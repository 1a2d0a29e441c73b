"""What each part of a job needs of the others. The refusals of `check` and the manual's table follow from it.

A method or a codec declares its traits in its own file. This file does not import torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import TYPE_CHECKING, Any, NamedTuple

from quorumsgd.config.plugin import Plugin
from quorumsgd.config.schema import Config, default_name
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.traits import Trait, Traits

if TYPE_CHECKING:
    from quorumsgd.aggregators.chain import Chain
    from quorumsgd.attacks.base import Attack
    from quorumsgd.link.codecs.base import Codec
    from quorumsgd.methods.base import Method


@dataclass(frozen=True)
class Part:
    """What one key of a config brings into the job."""

    key: str
    value: str
    traits: Traits
    fix: str  # how the user takes it out again


class Setting(NamedTuple):
    """A key that is a part of the job unless it is `off`."""

    key: str
    off: Any
    example: Any  # for the manual
    traits: Traits


def _needs(*traits: Trait) -> Traits:
    return Traits(needs=dict.fromkeys(traits, ""))


def _lacks(trait: Trait, reason: str = "") -> Traits:
    return Traits(lacks={trait: reason})


_BATCHED = _needs(
    Trait.ONE_POINT, Trait.ONE_PROCESS, Trait.ONE_SERVER, Trait.ONE_BATCH, Trait.NO_AUTOCAST, Trait.UNCOMPILED
)

_AUDIT = _needs(Trait.REPEATABLE, Trait.SERVER_DATA)

SETTINGS = (
    Setting("audit", None, 1, _AUDIT),
    Setting("balance_classes", False, True, _needs(Trait.LABELS, Trait.DRAWS_BY_CLASS)),
    Setting("weigh_sites", "equal", "size", _needs(Trait.WEIGHTS)),
    Setting("batched", False, True, _BATCHED),
    Setting("shards", 1, 4, _needs(Trait.COLUMNS, Trait.ONE_SERVER).changed(lacks={Trait.ONE_PROCESS: ""})),
    Setting("servers", 1, 3, _lacks(Trait.ONE_SERVER)),
    Setting("transport", "inprocess", "grpc", _lacks(Trait.ONE_PROCESS)),
    Setting("wire", "float32", "bfloat16", _lacks(Trait.UNROUNDED_WIRE)),
    Setting("worker_momentum", 0, 0.9, _lacks(Trait.NO_MOMENTUM)),
    Setting("accumulate", 1, 2, _lacks(Trait.ONE_BATCH)),
    Setting("precision", "float32", "bfloat16", _lacks(Trait.NO_AUTOCAST)),
    Setting("compile", False, True, _lacks(Trait.UNCOMPILED)),
    Setting("loaders", 0, 2, _lacks(Trait.NO_LOADERS)),
    Setting("loss", Plugin("model"), "cross_entropy", _lacks(Trait.MODELS_LOSS)),
    Setting("metrics", (), "f1", _needs(Trait.LABELS)),
    Setting("validation", 0, 0.1, _needs(Trait.NUMBERED)),
    Setting("epochs", None, 1, _needs(Trait.NUMBERED)),
    Setting("split", Plugin("iid"), "dirichlet", _needs(Trait.SERVER_DATA)),
)

# What serves instead, by the keys of two parts that conflict.
ADVICE = {
    ("audit", "data"): " The default defends private data by a vote.",
}

# A grid skips a cell that conflicts over one of these, as it skips one with too few workers for its rule.
SKIPPED_IN_A_GRID = (Trait.PLAIN_MEAN, Trait.WEIGHTS, Trait.EVERY_WORKER)


def setting_parts(config: Config) -> list[Part]:
    parts = []
    for key, off, _, traits in SETTINGS:
        value = config.audits if key == "audit" else getattr(config, key)
        if value != off:
            fix = f"remove {key}" if off in (None, ()) else f"set {key} to {_text(off)}"
            parts.append(Part(key, _text(value), traits, fix))
    return parts


def method_parts(name: str, method: "Method", workers: int) -> list[Part]:
    parts = [Part("method", name, method.traits, "use another method, such as sgd")]
    if not method.works_by_columns:
        traits = _lacks(Trait.COLUMNS, "its server works on whole updates")
        parts.append(Part("method", name, traits, "use another method, such as sgd or diloco"))
    if method.draws_workers(workers):
        traits = _lacks(Trait.EVERY_WORKER, "a round asks only some workers")
        parts.append(Part("method", name, traits, "set method.fraction to 1"))
    if method.ranks_per_shard > 1:
        traits = _lacks(Trait.ONE_POINT, "the workers of a pair compute at two points")
        parts.append(Part("method", name, traits, "set method.pairs to false"))
    return parts


def codec_parts(name: str, codec: "Codec | None") -> list[Part]:
    return [] if codec is None else [Part("compress", name, codec.traits, "remove compress")]


def rule_parts(chain: "Chain", has_vote: bool = False) -> list[Part]:
    """A vote has a plain model beside that of the chain."""
    needs: dict[Trait, str] = {}
    if chain.root_size:
        needs |= {Trait.TRUSTED_UPDATE: "", Trait.SERVER_DATA: "the trusted update comes from them"}
    if chain.needs:
        needs[Trait.WHOLE_MODEL] = f"it uses {' and '.join(sorted(chain.needs))}"
    if "loss_after" in chain.needs:
        needs[Trait.SERVER_DATA] = "it uses loss_after"
    if chain.rule.needs_every_round:
        needs[Trait.EVERY_WORKER] = "it compares each worker's update with that of the step before"
    parts = [Part("rule", chain.name, Traits(needs=needs), "use another rule")]
    if chain.unsliceable:
        parts.append(Part("rule", chain.name, _lacks(Trait.COLUMNS, chain.unsliceable), "use another rule"))
    if chain.before or not chain.rule.is_plain_mean:
        parts.append(Part("rule", chain.name, _lacks(Trait.PLAIN_MEAN), "set rule to average"))
        if not has_vote:
            traits = _lacks(Trait.WEIGHTS, "it withstands attackers by counting every worker once")
            parts.append(Part("rule", chain.name, traits, "use a plain mean, as the default has where it can vote"))
    return parts


def optimizer_parts(name: str, is_elementwise: bool) -> list[Part]:
    traits = _lacks(Trait.COLUMNS, "it may look at a whole layer at once")
    return [] if is_elementwise else [Part("optimizer", name, traits, "use another optimizer, such as adamw or sgd")]


def attack_parts(name: str, attack: "Attack") -> list[Part]:
    return [Part("attack", name, _needs(Trait.LABELS), "use another attack")] if attack.needs_labels else []


def data_parts(name: str, is_on_server: bool, is_stream: bool) -> list[Part]:
    if is_stream:
        lacking = Trait.SERVER_DATA, Trait.NUMBERED, Trait.DRAWS_BY_CLASS, Trait.WEIGHTS
        traits = Traits(lacks=dict.fromkeys(lacking, "it is a stream"))
        return [Part("data", name, traits, "give the data __len__ and __getitem__")]
    traits = _lacks(Trait.SERVER_DATA, "each worker has its own data")
    return [] if is_on_server else [Part("data", name, traits, "give the server the data")]


class Conflict(NamedTuple):
    trait: Trait
    needing: Part
    lacking: Part


def conflicts(parts: Sequence[Part]) -> Iterator[Conflict]:
    for part, other in permutations(parts, 2):
        for trait in part.traits.needs:
            if not other.traits.offers(trait):
                yield Conflict(trait, part, other)


def why_unrepeatable(parts: Sequence[Part]) -> str | None:
    """Return the first reason why only a shard's own worker can compute its task, if there is one."""
    for part in parts:
        for trait in _AUDIT.needs:
            if not part.traits.offers(trait):
                return f"the server cannot repeat the work of {part.key} {part.value}: {part.traits.lacks[trait]}"
    return None


def check_combination(parts: Sequence[Part]) -> None:
    conflict = next(conflicts(parts), None)
    if conflict is not None:
        error = Infeasible if conflict.trait in SKIPPED_IN_A_GRID else InputError
        raise error(_refusal(*conflict))


def _refusal(trait: Trait, needing: Part, lacking: Part) -> str:
    name = f"{needing.key} {needing.value}" if default_name(needing.key) else needing.key
    need = f"{name} needs {trait.value}"
    if needing.traits.needs[trait]:
        need += f", since {needing.traits.needs[trait]}"
    lack = f"{lacking.key} is {lacking.value}"
    if lacking.traits.lacks[trait]:
        lack += f": {lacking.traits.lacks[trait]}"
    fixes = f"{lacking.fix[0].upper()}{lacking.fix[1:]}, or {needing.fix}."
    return f"{need}, but {lack}.\n{fixes}{ADVICE.get((needing.key, lacking.key), '')}"


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)
