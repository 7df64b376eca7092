"""Asks the engine how it is doing, off the UI thread, and speaks only when something changed."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from textual.message import Message

from glmchat.engine.messages import ExpertMap, Responder, Telemetry
from glmchat.errors import GlmchatError
from glmchat.ui import background
from glmchat.ui.panels.readings import Sample

_BUSY_S = 0.5
_LARGE_MAP_S = 0.9  # drawing one costs the engine about 15 ms
_LARGE_MAP = 4096  # experts
_RESTING_S = 2.0
_ADVICE_S = 4.0
_ADVICE_SHARE = 0.005  # of the time, since working advice out holds the GIL


@dataclass
class Observed(Message):
    responder: Responder
    sample: Sample
    experts: ExpertMap | None
    advice: str | None


class Watcher:
    def __init__(self, responder: Responder, post: Callable[[Observed], object]) -> None:
        self._responder, self._post = responder, post
        self._woken = threading.Event()
        self._is_stopped = False
        self._seconds = 0.0  # runs only while the engine does, so that a rest is no slow spell
        self._advice: str | None = None
        self._advice_due = 0.0
        background.start(self._watch)

    def look_now(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def _watch(self) -> None:
        before: Telemetry | None = None
        was_moving, looked = False, time.monotonic()
        while not self._is_stopped:
            self._woken.clear()
            try:
                now = self._responder.telemetry()
                is_moving = now is not None and (now != before or now.running > 0)
                elapsed, looked = time.monotonic() - looked, time.monotonic()
                if now and before and (now.running or now.tiers != before.tiers):
                    self._seconds += elapsed
                if now and (is_moving or was_moving):  # once more, to put the map's flashes out
                    self._report(now, is_resting=not is_moving)
            except GlmchatError:  # a server that is away; the next reply will say so
                now, is_moving = before, False
            before, was_moving = now, is_moving
            busy_s = _LARGE_MAP_S if now and now.sizes.experts > _LARGE_MAP else _BUSY_S
            self._woken.wait(busy_s if is_moving else _RESTING_S)

    def _report(self, telemetry: Telemetry, *, is_resting: bool) -> None:
        began = time.monotonic()
        if is_resting or began >= self._advice_due:
            self._advice = self._responder.advice()
            self._advice_due = began + max(_ADVICE_S, (time.monotonic() - began) / _ADVICE_SHARE)
        sample = Sample(self._seconds, telemetry)
        self._post(Observed(self._responder, sample, self._responder.expert_map(), self._advice))
