"""Reporting TensorRT's build phases as progress."""

from contextlib import suppress

from trtkit.core.progress import Activity, Advance


class BuildPhases:
    """The methods of an `IProgressMonitor`. The outermost phase is counted with `advance`, and the others on their own.

    A phase that has others inside spends nearly all its time in one of its steps, so only the innermost have a pace.
    """

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._inner: dict[str, Activity] = {}

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        if not parent:
            self._advance(0, left=steps)
            return
        if outer := self._inner.get(parent):
            outer.seconds = 0
        self.phase_finish(phase)
        self._inner[phase] = Activity(phase, steps)
        self._inner[phase].advance(0)

    def step_complete(self, phase: str, step: int) -> bool:
        if activity := self._inner.get(phase):
            activity.advance(max(step + 1 - activity.done, 0))
        else:
            self._advance(1)
        return True

    def phase_finish(self, phase: str) -> None:
        with suppress(KeyError):
            self._inner.pop(phase).finish()

    def close(self) -> None:
        """End the phases that a failed or cancelled build has left open."""
        for phase in list(self._inner):
            self.phase_finish(phase)
