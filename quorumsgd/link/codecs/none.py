from quorumsgd.registry import CODECS


@CODECS.register("none")
def none() -> None:
    """Sends models and updates without compression."""
