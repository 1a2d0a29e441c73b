"""Which transport a job uses with the torch that is installed."""

import logging
from typing import TypeVar

import torch

from quorumsgd.config.schema import Config
from quorumsgd.errors import InputError
from quorumsgd.transport.tensorpipe.agent import missing_from_torch

log = logging.getLogger("quorumsgd")

AnyConfig = TypeVar("AnyConfig", bound=Config)


def with_usable_transport(config: AnyConfig) -> AnyConfig:
    """On a torch without RPC, change the default transport to grpc, and refuse an rpc that the config asks for."""
    if config.transport != "rpc":
        return config
    missing = missing_from_torch()
    if missing is None:
        return config
    lack = f"torch {torch.__version__} lacks {missing}"
    if "transport" in config.model_fields_set:
        raise InputError(
            f"transport is rpc, but {lack}.\n"
            "Add --set transport=grpc, which trains the same model, or install torch 2.16 or older."
        )
    log.warning(f"{lack}, so the transport is grpc and not rpc. Set transport to grpc to hide this warning.")
    return config.model_copy(update={"transport": "grpc"})
