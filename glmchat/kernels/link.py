"""The link between host and device memory: queues that run side by side, ordered by fences."""

from typing import Protocol

import numpy as np


class Fence(Protocol):
    """A point in a lane."""

    def synchronize(self) -> None:
        """Block until the lane has passed it. May be called from any thread."""


class Lane(Protocol):
    """Runs what it is given in order, after the call has returned."""

    def copy(self, target: int, source: int, size: int) -> None: ...

    def after(self, fence: Fence | None) -> None:
        """Hold later work back until `fence` is passed."""

    def mark(self, is_timed: bool = False) -> Fence: ...


class Link(Protocol):
    @property
    def compute(self) -> Lane:
        """Where the back end's operations run."""

    @property
    def up(self) -> Lane: ...

    @property
    def down(self) -> Lane: ...

    def seconds_between(self, start: Fence, stop: Fence) -> float:
        """For timed fences that have been passed."""

    def pin(self, memory: np.ndarray) -> bool:
        """Lock page-aligned host memory for fast copies until `close`, and say whether it worked.

        No copy may span two pinned ranges. Memory that was refused is still copied, more slowly.
        """

    def close(self) -> None: ...
