"""The user's own attack: a plain function that returns the row to send, or the poisoned batch."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from quorumsgd.attacks.base import Attack, Setting, View
from quorumsgd.attacks.custom_data import DATA, FunctionDataAttack
from quorumsgd.attacks.defence import Defence
from quorumsgd.errors import InputError
from quorumsgd.hardware.plugin_devices import plugin_generator
from quorumsgd.registry import ATTACKS, Entry
from quorumsgd.registry.plugin_state import check_state_size, kept_state, lent_state
from quorumsgd.registry.table import Factory

log = logging.getLogger("quorumsgd")
_warn_once = cache(log.warning)

STATE_ROWS, STATE_BYTES = 32, 1 << 22  # a state may have the sum of these


def register_attack(name: str) -> Callable[[Factory], Factory]:
    """Give your own attack a name, which the config key `attack` then accepts in this program.

    Your function returns the update that the attacker sends. It gets each of these that it names as a parameter:
    `gradient` (what the attacker would send if it were honest), `honest` (a matrix with one honest worker's update in
    each row), `attackers`, `generator`, `step`, `rank`, `state`, `layers`, `parameters` and `defence`.
    [The guide](extending.md#what-an-attack-may-know) explains them. Its other parameters are the attack's options.

    A function that names `inputs` and `targets` is a data attack. It gets each of the attacker's batches, and returns
    the poisoned inputs and targets.

    Args:
        name: The name of the attack.

    Returns:
        A decorator for your function.

    Example:
        @quorumsgd.register_attack("overshoot")
        def overshoot(honest, strength: float = 5.0):
            return -strength * honest.mean(dim=0)
    """
    return ATTACKS.register(name)


def build_attack(entry: Entry, arguments: Mapping[str, Any]) -> Attack:
    if isinstance(entry.factory, type) and issubclass(entry.factory, Attack):
        return entry.factory(**arguments)
    return (FunctionDataAttack if entry.wanted(arguments) & DATA else FunctionAttack)(entry, arguments)


@dataclass
class FunctionAttack(Attack):
    entry: Entry
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._wanted = self.entry.wanted(self.arguments)
        self.knows_honest = bool(self._wanted & {"honest", "defence"})
        self.spare_state_bytes = STATE_BYTES if "state" in self._wanted else 0

    def same_for_all(self, setting: Setting) -> bool:
        return not self._wanted & {"gradient", "generator", "rank", "state"}

    @property
    def state_rows(self) -> int:
        return STATE_ROWS if "state" in self._wanted else 0

    def check(self, setting: Setting) -> str | None:
        if self._wanted & {"layers", "parameters"}:
            setting.model_facts(self.entry.name)
        return None

    def forge(self, view: View) -> Tensor:
        title, device = f"attack {self.entry.name}", view.gradient.device
        given = {name: make() for name, make in self._makers(view).items() if name in self._wanted}
        with plugin_generator(view.seed, device) as given["generator"]:
            row = self.entry.call(self.arguments, **given)
        if not isinstance(row, Tensor):
            raise InputError(f"{title} returned a {type(row).__name__}. Make it return a tensor.")
        if row.shape not in (view.gradient.shape, (len(view.allies), len(view.gradient))):
            _warn_once(
                f"{title} returned the shape {tuple(row.shape)}, not {tuple(view.gradient.shape)}. "
                "Such rows are rejected, so the run does not show what the rule withstands."
            )
        if "defence" in given:
            given["defence"].check_unchanged()
        state = kept_state(given.get("state", {}), title)
        check_state_size(state, STATE_ROWS * view.gradient.nbytes + STATE_BYTES, title)
        view.state.clear()
        view.state.update(state)
        return row.detach().to(view.gradient)

    def _makers(self, view: View) -> dict[str, Callable[[], Any]]:
        """Each tensor is a copy, which the function may change."""
        return {
            "gradient": view.gradient.clone,
            "honest": view.honest.clone,
            "attackers": lambda: view.attackers,
            "step": lambda: view.step,
            "rank": lambda: view.rank,
            "state": lambda: lent_state(view.state, view.gradient.device),
            "layers": lambda: dict(view.setting.model_facts(self.entry.name).layers),
            "parameters": lambda: view.parameters().clone(),
            "defence": lambda: Defence(view),
        }
