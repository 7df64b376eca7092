"""Loading, switching and serving the model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from textual.screen import Screen

from glmchat import settings
from glmchat.checkpoint.downloading.presets import find_preset, is_on_disk, local_path
from glmchat.engine.conversations.authorship import loadable_name, source_of
from glmchat.engine.messages import Request, Responder
from glmchat.engine.opening import open_responder
from glmchat.errors import GlmchatError
from glmchat.options import ModelOptions
from glmchat.progress import Notice, Progress
from glmchat.ui.actions import ActionRequested
from glmchat.ui.activity import Activity
from glmchat.ui.background import off_thread
from glmchat.ui.chat_layout import ChatLayout
from glmchat.ui.chat_state import ChatState
from glmchat.ui.handlers.base import Handler
from glmchat.ui.model_holder import LoadCancelled, ModelHolder
from glmchat.ui.panels.poller import StatsPoller
from glmchat.ui.problems import explain, explain_failure
from glmchat.ui.screens.dialogs import ConfirmDialog, TextDialog
from glmchat.ui.screens.models import ModelScreen
from glmchat.units import format_size

if TYPE_CHECKING:
    from glmchat.server.hosting import BackgroundServer

_ASK_BEFORE_BYTES = 10 << 30


class ModelHandler(Handler):
    def __init__(
        self, screen: Screen[None], state: ChatState, ui: ChatLayout, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when loading a model or starting the server has ended."""
        super().__init__(screen, state, ui)
        self._on_change = on_change
        self.activity: Activity | None = None
        self._holder = ModelHolder()
        self._poller: StatsPoller | None = None
        self._server: BackgroundServer | None = None
        self._remote_model: str | None = self.launch.flags.get("model")

    @property
    def description(self) -> tuple[str, str]:
        """The model's name for the title bar, and details such as its device."""
        info = self.state.stats.info
        if info is None:
            name = self.launch.client.connect or self.launch.model.model
            return (
                (_short(name), " · loading") if self.activity else ("no model", " · F9 chooses one")
            )
        details = [
            "small demo model" if info.name == "starter" else "",
            {"cpu": "CPU", "cuda": "GPU"}.get(info.device, info.device),
            f"serving {self._server.url}" if self._server else "",
        ]
        return _short(info.name), "".join(f" · {detail}" for detail in details if detail)

    async def start(self) -> None:
        launch = self.launch
        if launch.server:
            self.screen.run_worker(self._serve())
        if launch.responder:
            self._use(launch.responder)
        elif launch.client.connect or not await off_thread(self._needs_download):
            self._load()
        else:
            await self._choose(is_first_run=True)

    async def offer_if_none(self) -> None:
        if self.state.responder or self.activity:
            return
        if self.launch.client.connect:
            self._load()
        else:
            await self._choose()

    def poll_now(self) -> None:
        if self._poller:
            self._poller.poll_now()

    def stop(self) -> None:
        self._holder.abandon()
        if self._poller:
            self._poller.stop()

    def close(self) -> None:
        """Block until the server and the model are closed."""
        if self._server:
            self._server.close()
        self._holder.close()

    async def do_model(self, event: ActionRequested) -> None:
        if url := self.launch.client.connect:
            how = f"The name of a model that {url} serves; empty for its first."
            name = event.argument or await self.ask(
                TextDialog("Model", how, self._remote_model or "")
            )
            if name is not None:
                self._remote_model = name or None
                self._load()
        elif event.argument:
            await self._switch(event.argument)
        else:
            await self._choose()

    async def do_switch(self, _: ActionRequested) -> None:
        if (reply := self.state.current.other_author) is None:
            raise GlmchatError("This conversation has no other model.")
        if self.launch.client.connect and not reply.source:
            self._remote_model = reply.model
            self._load()
        elif not self.launch.client.connect and (name := loadable_name(reply)):
            await self._switch(name, is_chosen=False)
        else:
            how = "Start glmchat without --connect." if reply.source else "/model chooses one."
            raise GlmchatError(f"The model {reply.model} cannot be loaded from here. {how}")

    async def load_again(self) -> None:
        """Apply changed options, unless that would start a download."""
        if self.state.responder or self.activity or not await off_thread(self._needs_download):
            self._load()

    def _needs_download(self) -> bool:
        name = self.launch.model.model
        return bool(find_preset(name)) and not is_on_disk(name)

    async def _choose(self, *, is_first_run: bool = False) -> None:
        choices = ModelScreen(self.launch.model, self.state.stats.readings.latest, is_first_run)
        if name := await self.ask(choices):
            await self._switch(name)

    async def _switch(self, name: str, *, is_chosen: bool = True) -> None:
        """Check the name before unloading, so that a wrong one leaves the current model loaded.

        A model that `is_chosen` becomes the default.
        """
        await off_thread(partial(_require_mirrors, self.launch.model))
        if not (find_preset(name) or local_path(name).exists()):  # the hub may be slow to answer
            self.tell(f"Looking for {name}…")
        missing = await off_thread(lambda: _bytes_to_download(name, self.launch.model.exact))
        if missing > _ASK_BEFORE_BYTES:
            question = f"{name} needs a download of {format_size(missing)}. Start it?"
            if not await self.ask(ConfirmDialog("Download", question, "download")):
                return
        self.launch.model = replace(self.launch.model, model=name)
        self.launch.flags = {**self.launch.flags, "model": name}  # it is not config.toml's
        self._load(is_chosen=is_chosen)

    def _load(self, *, is_chosen: bool = False) -> None:
        self.state.source = "" if self.launch.client.connect else source_of(self.launch.model.model)
        self._use(None)
        self.activity = Activity("Connecting" if self.launch.client.connect else "Loading")
        self.screen.run_worker(self._finish_loading(self.activity, is_chosen))

    async def _finish_loading(self, activity: Activity, is_chosen: bool) -> None:
        launch = self.launch

        def report(event: Progress | Notice) -> None:
            if isinstance(event, Progress):
                activity.report(event)
            else:
                self.screen.call_later(lambda: self.state.current.note(event.text))

        slots = launch.server.slots if launch.server else 1
        opener = partial(
            open_responder,
            launch.model,
            launch.client,
            slots=slots,
            remote_model=self._remote_model,
        )
        try:
            self._use(await off_thread(lambda: self._holder.load(opener, report)))
            if is_chosen:
                await off_thread(lambda: settings.save({"model": self.state.source}))
        except LoadCancelled:
            pass
        except Exception as error:
            if self.activity is activity:
                self.state.current.note(explain_failure(error, launch), "error")
        if self.activity is activity:
            self.activity = None
            for chat in [] if self.state.responder else self.state.open_chats.values():
                chat.stop()
        self._on_change()

    def _use(self, responder: Responder | None) -> None:
        self.state.responder = responder
        if self._poller:
            self._poller.stop()
        self._poller = StatsPoller(responder, self.screen.post_message) if responder else None
        self.state.stats.reset(responder.info if responder else None)
        self.ui.panels.redraw()
        self.ui.stats_line.redraw()
        for chat in self.state.open_chats.values():
            if chat.reply:
                chat.stop()
            chat.chat.source = self.state.source
            chat.use(responder)
        self.ui.transcript.update(self.state.current.blocks())

    async def _serve(self) -> None:
        try:
            self._server = await off_thread(self._start_server)
        except Exception as error:
            self.state.current.note(explain(error), "error")
        self._on_change()

    def _start_server(self) -> "BackgroundServer":
        from glmchat.server.hosting import BackgroundServer

        assert self.launch.server
        defaults = Request(kv_folder=self.state.library.requests_folder())
        key = self.launch.client.api_key
        return BackgroundServer(lambda: self.state.responder, self.launch.server, key, defaults)


def _require_mirrors(options: ModelOptions) -> None:
    from glmchat.experts.mirrors import require_folders

    require_folders(options.mirror)


def _bytes_to_download(model: str, as_stored: bool) -> int:
    from glmchat.checkpoint.status import model_status
    from glmchat.models.families import describe

    found = model_status(model, as_stored)
    describe(found.source.config)
    return found.download_bytes


def _short(name: str) -> str:
    return name if "://" in name else name.rstrip("/").rpartition("/")[2]
