"""Trying a change on three of a model's blocks, where the whole model is slow to build."""

import logging
from collections.abc import Callable
from dataclasses import replace

from trtkit.core.errors import TrtkitError
from trtkit.graph.edit import name_of, tensors
from trtkit.pipeline.storage.recipes import for_optimized, for_original
from trtkit.pipeline.storage.tuned_plan import TUNED_OPTIONS
from trtkit.search.fastest import DUEL_ROUNDS, Choice, Trial, beats, in_turns
from trtkit.tuning.candidates import Candidates
from trtkit.tuning.repeats import cut_out
from trtkit.tuning.timing import stopwatch

log = logging.getLogger(__name__)

SLOW_BUILD_SECONDS = 30  # below this, building two cut-outs would save little over building the whole


class CutOuts:
    """Times changes on cut-outs. Each choice's is built once."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._engines: dict[Choice, bytes | None] = {}

    def refusal(self, choice: Choice, in_time: Callable[[], bool]) -> Trial | None:
        """Return the trial, if a cut-out shows that the choice's last change does not pay."""
        if not self._can_tell(choice):
            return None
        engines = []
        for each in (choice, choice.parent):
            if not in_time() or (engine := self._engine(each)) is None:
                return None
            engines.append(engine)
        ours, theirs = in_turns([stopwatch(self._candidates.first, engine) for engine in engines], DUEL_ROUNDS)
        if beats(ours, theirs):
            return None
        ratio = sum(ours) / sum(theirs)
        return Trial(choice, "unpromising", f"on three of the blocks, it takes {ratio:.2f} of the time")

    def _can_tell(self, choice: Choice) -> bool:
        base = self._candidates.journal.trial(Choice(choice.base))
        if not choice.changes or not base or base.outcome != "met" or base.seconds < SLOW_BUILD_SECONDS:
            return False
        change = choice.changes[-1]
        if change.kind in TUNED_OPTIONS or not (shorter := cut_out(self._candidates.get(choice.parent).workload)):
            return False
        present = {*tensors(shorter.model), *shorter.work, *map(name_of, shorter.model.graph)}
        return change.kind == "skip" or not present.isdisjoint(change.names)

    def _engine(self, choice: Choice) -> bytes | None:
        if choice not in self._engines:
            whole, engine = self._candidates.get(choice), None
            if shorter := cut_out(whole.workload):
                recipe = for_optimized(for_original(whole.recipe, whole.workload), shorter)
                try:
                    engine = self._candidates.build(choice, replace(whole, workload=shorter, recipe=recipe)).engine
                except TrtkitError as error:
                    log.info("The whole model is built, since a cut-out of it cannot be: %s", error)
            self._engines[choice] = engine
        return self._engines[choice]
