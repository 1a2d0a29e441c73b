"""Any of the rules as a strategy for Flower's message API."""

from quorumsgd.errors import needs_extra

with needs_extra("flower", "quorumsgd.integrations.flower"):
    from quorumsgd.integrations.flower.strategy import RobustStrategy

__all__ = ["RobustStrategy"]
