"""Holds the one model that is loaded, and swaps it without a restart."""

import gc
import threading
from collections.abc import Callable

from glmchat.engine.messages import Responder
from glmchat.progress import Notice, Progress, Reporter


class Superseded(Exception):
    """Another model was chosen, or the app is closing."""


class Host:
    def __init__(self) -> None:
        self._responder: Responder | None = None
        self._wanted: object = None
        self._memory = threading.Lock()  # one model is out of it before the next goes in

    def load(self, opener: Callable[[Reporter], Responder], report: Reporter) -> Responder:
        """Blocks. A later `load` or `abandon` makes this one raise Superseded."""
        self._wanted = wanted = object()
        is_loading = True

        def report_or_give_up(event: Progress | Notice) -> None:
            if is_loading and self._wanted is not wanted:
                raise Superseded
            report(event)

        with self._memory:
            if self._responder:
                self.close()
                gc.unfreeze()
                gc.collect()
            responder = opener(report_or_give_up)
            gc.freeze()  # a full collection over the engine's objects would stall keys and decode
            is_loading = False
            if self._wanted is not wanted:
                responder.close()
                raise Superseded
            self._responder = responder
            return responder

    def abandon(self) -> None:
        self._wanted = None

    def close(self) -> None:
        responder, self._responder = self._responder, None
        if responder:
            responder.close()
