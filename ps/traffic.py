"""Counts the bytes of a step's tasks and results."""

from dataclasses import dataclass


@dataclass
class Traffic:
    sent: int = 0
    received: int = 0

    def take(self) -> dict[str, float]:
        counts: dict[str, float] = {"bytes_sent": self.sent, "bytes_received": self.received}
        self.sent = self.received = 0
        return counts
