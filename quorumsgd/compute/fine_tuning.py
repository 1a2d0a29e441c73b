"""What the optimizer `auto` stands for, which depends on whether the model is pretrained."""

from torch import nn

from quorumsgd.config.plugin import Plugin
from quorumsgd.errors import InputError

FINE_TUNING_RATE = 5e-5
ADAPTER_RATE = 2e-4  # an adapter starts from nothing, and the weights beneath it cannot be harmed
HIGHEST_UNNAMED_RATE = 1e-3


def is_pretrained(plugin: Plugin, model: nn.Module) -> bool:
    """The option is `pretrained` here and in timm, and `weights` in torchvision. Hugging Face models name a source."""
    if plugin.options.get("pretrained") or isinstance(plugin.options.get("weights"), str):
        return True
    return any(getattr(module, "name_or_path", None) for module in model.modules())


def chosen_optimizer(optimizer: Plugin, model_plugin: Plugin, model: nn.Module, from_scratch: str) -> Plugin:
    """Replace the name `auto`. The rates that train a new model would wreck a pretrained one in a few steps."""
    if not optimizer.is_named("auto"):
        return optimizer
    if not is_pretrained(model_plugin, model):
        return Plugin(from_scratch, optimizer.options)
    has_adapter = any(hasattr(module, "peft_config") for module in model.modules())
    options = {"lr": ADAPTER_RATE if has_adapter else FINE_TUNING_RATE, **optimizer.options}
    if isinstance(options["lr"], int | float) and options["lr"] > HIGHEST_UNNAMED_RATE:
        raise InputError(
            f"optimizer.lr is {options['lr']:g}, which is high for adamw, the default for a pretrained model.\n"
            f"Lower it to {HIGHEST_UNNAMED_RATE:g} or less, or set optimizer.name to sgd or adamw."
        )
    return Plugin("adamw", options)
