"""What a server can learn of its workers' processes, other than through their connections."""


class Launcher:
    """It knows nothing, as on a cluster. The launcher of a local run knows more."""

    def starting(self) -> set[int]:
        """Return the workers whose processes are running, and not yet ready to answer."""
        return set()

    def restartable(self) -> set[int]:
        """Return the workers that get a new process if theirs dies."""
        return set()
