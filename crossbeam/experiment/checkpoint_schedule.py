"""Decides when the training loop saves a checkpoint."""

import dataclasses
import time

from crossbeam.config.component import ComponentConfig, from_setting


def is_multiple(step: int, interval: int) -> bool:
    """Returns whether `step` is a multiple of `interval`. An interval of 0 means never."""
    return interval > 0 and step % interval == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointSchedule(ComponentConfig):
    """The intervals between saves, in steps and in minutes. 0 disables either."""

    every: int = from_setting("checkpoint.every")
    minutes: float = from_setting("checkpoint.minutes")

    def is_overdue(self, last_save_time: float) -> bool:
        """Returns whether `minutes` have passed since `last_save_time`, by `time.monotonic`."""
        return 0 < self.minutes * 60 < time.monotonic() - last_save_time

    def should_save(self, step: int, last_saved_step: int | None, is_overdue: bool) -> bool:
        """Returns whether a checkpoint is due at `step`.

        Args:
            step: The number of steps taken.
            last_saved_step: The step of the latest checkpoint, if there is one.
            is_overdue: Whether any host reports `is_overdue`. With several hosts that arrives one
                step late, so it is ignored at the step after a save.
        """
        return (is_overdue and step - 1 != last_saved_step) or is_multiple(step, self.every)
