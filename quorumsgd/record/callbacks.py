"""Whoever follows a run: the display, the JSON lines, TensorBoard and Prometheus are each a callback."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

Record = Mapping[str, Any]  # a line of `metrics.jsonl`, `events.jsonl` or `suspicion.jsonl`


class Callback:
    """Follows a run. Subclass it, override the methods that you need, and list it under the config key `callbacks`.

    A callback from the config gets its calls in order, on a thread of its own, so training does not wait for it.
    [The guide](training.md#callbacks) says what happens if it falls behind. The package's own callbacks, such as the
    progress display, are called directly, and their `recorded`, `evaluated` and `sync` from two threads.

    Attributes:
        closing_seconds: How many seconds the end of the run waits for your callback to finish. The default is 30.

    Example:
        class PrintScores(quorumsgd.Callback):
            def evaluated(self, record):
                print(record["step"], record["accuracy"])


        quorumsgd.run({"callbacks": [PrintScores], "transport": "inprocess"})
    """

    closing_seconds: float = 30

    def went_back(self, done: int) -> None:
        """Called when the run continues from an earlier step, as after a resume or a rollback.

        Args:
            done: The last step that still counts. Discard what you have recorded of later steps, which come again.
        """

    def started(self, done: int, steps: int, workers: int) -> None:
        """Called when the workers have connected and training begins.

        Args:
            done: How many steps are already done. It is 0 in a new run.
            steps: How many steps the whole run has.
            workers: How many workers the job has.
        """

    def wants_evaluation(self, step: int) -> bool:
        """Ask for an evaluation besides those that `eval_every` schedules.

        Training waits for this answer, which is asked for outside the order of the other calls. A callback that takes
        over a second is not asked again.

        Args:
            step: The step that has just been made.

        Returns:
            Whether to evaluate the model after this step.
        """
        return False

    def stepped(self, record: Record, suspects: Mapping[int, float]) -> None:
        """Called as soon as this server has made a step, before any evaluation.

        Args:
            record: The step's line of `metrics.jsonl`, as yet without scores.
            suspects: The [suspicion](faults.md#suspicion) of each worker that is suspect and not banned, by rank.
        """

    def recorded(self, record: Record) -> None:
        """Called for each step, in order. After `went_back`, the later steps come again.

        Args:
            record: The step's line of `metrics.jsonl`, with its scores if the step was evaluated.
        """

    def evaluated(self, record: Record) -> None:
        """Called after `recorded`, for each step that this server has evaluated.

        Args:
            record: The step's line of `metrics.jsonl`, with its scores.
        """

    def happened(self, event: Record) -> None:
        """Called for each event, such as a late worker or a rejected update.

        Args:
            event: A line of `events.jsonl`, with the keys `step`, `worker`, `kind` and `detail`.
        """

    def judged(self, suspicion: Record) -> None:
        """Called at regular steps, with how suspect each worker has recently been.

        Args:
            suspicion: A line of `suspicion.jsonl`.
        """

    def banned(self, ranks: Sequence[int]) -> None:
        """Called at the start, and after each ban.

        Args:
            ranks: All the workers that are banned so far.
        """

    def sync(self) -> None:
        """Called before a checkpoint is committed. Flush your records here, so that they keep up with the checkpoint.

        The checkpoint waits only for the package's own callbacks.
        """

    def finished(self, summary: Record) -> None:
        """Called when the run has its result.

        Args:
            summary: The contents of `summary.json`.
        """

    def ended(self) -> None:
        """Called last, however the run ends. Close your files and connections here."""


HOOKS = {name for name, value in vars(Callback).items() if callable(value) and not name.startswith("_")}


class Callbacks(Callback):
    """Passes each call on to all of these, in order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        for hook in HOOKS - vars(Callbacks).keys():
            setattr(self, hook, partial(self._tell_each, hook))

    def _tell_each(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)

    def wants_evaluation(self, step: int) -> bool:
        return any(callback.wants_evaluation(step) for callback in self._callbacks)

    def ended(self) -> None:
        with ExitStack() as stack:  # each is told, even if one fails
            for callback in self._callbacks:
                stack.callback(callback.ended)
