"""The types of a config's values: numbers, and the keys that have keys of their own."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat

USUAL_TOLERANCE = 0.01  # up to this, an audit asks for the same bits where the hardware is alike


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    """Read 1e6 as a whole number, and 1e30 too, so that it meets its key's limit."""
    return int(value) if isinstance(value, float) and value.is_integer() else _not_boolean(value)


Whole = Annotated[int, BeforeValidator(_whole)]
Real = Annotated[float, BeforeValidator(_not_boolean)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TargetScale(Section):
    """The value of the key `scale_targets`, once the scale is known."""

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]


class Audit(Section):
    replies: Whole = Field(1, ge=1)  # that the server recomputes for each question
    tolerance: Real = Field(USUAL_TOLERANCE, ge=0, lt=1)  # as a share of the recomputed tensor's length
    by: Literal["auto", "server", "peers"] = "auto"  # who repeats the work under the rule auto


def read_audit(value: Any) -> Any:
    """A bare number is that of the replies."""
    if isinstance(value, str) and value.lower() == "auto":
        return value
    if isinstance(value, bool):
        value = int(value)
    if isinstance(value, int | float):
        return {"replies": value} if value else None
    if not isinstance(value, dict | Audit | None):
        raise ValueError("should be auto, false, a number of replies, as in audit: 1, or options, as in {by: peers}")
    return value
