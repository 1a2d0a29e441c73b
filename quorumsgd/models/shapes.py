"""Checks that the built-in models make of their input."""

from quorumsgd.errors import InputError

Shape = tuple[int, ...] | None  # of one sample; None where a sample is not a single tensor


def image_shape(model: str, input_shape: Shape, least_side: int) -> tuple[int, int, int]:
    """Return the channels, height and width of an image that is large enough for the model."""
    if input_shape is None or len(input_shape) != 3 or min(input_shape[1:]) < least_side:
        raise InputError(
            f"model {model} needs images of at least {least_side} x {least_side} pixels, but the data's samples have "
            f"the shape {input_shape}.\nSet model to mlp, or set data to larger images, such as fashion_mnist."
        )
    channels, height, width = input_shape
    return channels, height, width
