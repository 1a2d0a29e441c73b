from quorumsgd.registry import CODECS


@CODECS.register("none")
def none() -> None:
    """Models and rows travel whole."""
