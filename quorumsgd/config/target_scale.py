"""The value of the key `scale_targets`, once the scale is known."""

from pydantic import BaseModel, ConfigDict, PositiveFloat


class TargetScale(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
