"""The app with nobody at it, for measuring what its drawing costs the engine."""

import asyncio
import tempfile
from pathlib import Path

from textual.drivers.headless_driver import HeadlessDriver
from textual.pilot import Pilot

from glmchat.engine.messages import Responder
from glmchat.options import ClientOptions, ReplyOptions
from glmchat.ui.app import ChatApp
from glmchat.ui.launch import Launch

_SIZE = 200, 60  # wide enough for the panels and the expert map
_POLL_S = 0.1


class _Discarding(HeadlessDriver):
    """Has every frame rendered down to its escape codes, which a headless app skips."""

    @property
    def is_headless(self) -> bool:
        return False


def answer_in_app(responder: Responder, letters: int, options: ReplyOptions) -> None:
    """Send a message of so many letters, and return when its reply has ended."""

    async def use(pilot: Pilot[None]) -> None:
        main = app.main
        while not main.models.responder:
            await asyncio.sleep(_POLL_S)
        await main.messages.send(("Rehearse. " * letters)[: letters - 1] + ".")
        while main.current.task:
            await asyncio.sleep(_POLL_S)
        app.exit()

    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(reply=options, client=ClientOptions(Path(folder)), responder=responder)
        app = ChatApp(launch, _Discarding)
        app.run(size=_SIZE, auto_pilot=use)
