"""How long a study has left, from the pace of the steps that it has made."""

import math
from collections.abc import Mapping, Sequence

from dialoc.running.study_steps import Step


class TimeLeft:
    """A step's work is its analysis's effort times its model's size. Without `efforts`, nothing is said."""

    def __init__(self, steps: Sequence[Step], efforts: Mapping[str, float]) -> None:
        sizes = {step.location: step.job.source.n_parameters for step in steps if step.job and step.job.source}
        self._steps, self._seconds, self._done = steps, 0.0, 0.0
        self._work = [efforts.get(step.entry.experiment, 0) * sizes.get(step.location, 0) for step in steps]
        self._efforts = efforts

    def took(self, number: int, seconds: float) -> None:
        if self._work[number]:
            self._seconds, self._done = self._seconds + seconds, self._done + self._work[number]

    def at(self, number: int) -> str:
        """A sentence, to follow another. Of two steps that exclude each other, the longer path is counted."""
        later = [(step, work) for step, work in zip(self._steps, self._work, strict=True)][number:]
        open_ = [(step, work) for step, work in later if step.job is None or step.job.source]
        work = sum(effort for step, effort in open_ if not step.entry.unless or step is later[0][0])
        if not (self._done and work):
            return " The time left will be known after this step." if self._efforts and work else ""
        minutes = math.ceil(work * self._seconds / self._done / 60)
        sentence = f" About {minutes} minute{'s' * (minutes > 1)} left"
        sentence += ", or less if steps are skipped" if any(step.entry.needs for step, _ in open_[1:]) else ""
        untimed = dict.fromkeys(
            step.entry.experiment for step, _ in open_ if step.entry.experiment not in self._efforts
        )
        return sentence + (f", not counting {' and '.join(untimed)}." if untimed else ".")
