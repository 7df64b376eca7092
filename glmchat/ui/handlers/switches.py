"""What has a state on screen, and the screens that only show things."""

from dataclasses import replace
from typing import Any

from glmchat import settings
from glmchat.errors import GlmchatError
from glmchat.options import OPTIONS
from glmchat.ui.actions import Wanted
from glmchat.ui.background import off_thread
from glmchat.ui.handlers import Handler
from glmchat.ui.screens.help import HelpScreen
from glmchat.ui.screens.map import MapScreen

_ROOM_FOR_PANELS = 100  # columns
_ROOM_FOR_BOTH = 120
_ROOM_TO_SPARE = 150


class Switches(Handler):
    _wants_sidebar: bool | None = None  # None goes by the terminal's width
    _wants_panels: bool | None = None

    @property
    def states(self) -> dict[str, str]:
        screen, info = self.screen, self.screen.seen.info
        options, thinking = screen.current.chat.options, info.thinking if info else "optional"
        think = {"never": "n/a", "always": "always"}.get(thinking, _word(not options.no_think))
        return {
            "sidebar": _word(screen.sidebar.display),
            "panels": _word(screen.engine_column.display),
            "think": think,
            "draft": options.draft,
        }

    def fit_regions(self, width: int) -> None:
        screen = self.screen
        has_sidebar = (
            width >= _ROOM_TO_SPARE if self._wants_sidebar is None else self._wants_sidebar
        )
        has_panels = width >= _ROOM_FOR_PANELS if self._wants_panels is None else self._wants_panels
        has_panels &= not has_sidebar or width >= _ROOM_FOR_BOTH
        if not has_sidebar and screen.sidebar.is_attached and screen.sidebar.has_focus_within:
            screen.composer.focus()
        screen.sidebar.display, screen.engine_column.display = has_sidebar, has_panels
        screen.ticker.display = not has_panels

    def show_sidebar(self) -> None:
        self._wants_sidebar = True
        self.fit_regions(self.screen.size.width)

    def leave_sidebar(self) -> None:
        """Go back to writing, and on a small terminal give the chat its room back."""
        if self.screen.size.width < _ROOM_FOR_BOTH:
            self._wants_sidebar = None
            self.fit_regions(self.screen.size.width)
        self.screen.composer.focus()

    async def configure(self, **values: Any) -> None:
        """Set reply options for this conversation, and for those begun from now on."""
        conversation = self.screen.current.conversation
        await off_thread(lambda: conversation.configure(**values))
        self.launch.reply = replace(self.launch.reply, **values)

    def do_sidebar(self, _: Wanted) -> None:
        self._wants_sidebar = not self.screen.sidebar.display
        self.fit_regions(self.screen.size.width)
        if self._wants_sidebar:
            self.screen.sidebar.chats.focus()

    def do_panels(self, _: Wanted) -> None:
        self._wants_panels = not self.screen.engine_column.display
        if self._wants_panels and self.screen.size.width < _ROOM_FOR_BOTH:
            self._wants_sidebar = None
        self.fit_regions(self.screen.size.width)

    async def do_think(self, wanted: Wanted) -> None:
        state = self.states["think"]
        if state == "n/a":
            raise GlmchatError("This model does not think before it answers.")
        if state == "always":
            raise GlmchatError("This model always thinks. think_budget in /settings cuts it short.")
        if wanted.argument not in ("", "on", "off"):
            raise GlmchatError("Thinking is either on or off.")
        await self.configure(
            no_think=wanted.argument == "off" if wanted.argument else state == "on"
        )

    async def do_draft(self, wanted: Wanted) -> None:
        chat, info = self.screen.current, self.screen.seen.info
        modes, now = ["auto", "off", *(info.draft_sources if info else ())], chat.chat.options.draft
        following = modes[(modes.index(now) + 1) % len(modes)] if now in modes else "auto"
        mode = OPTIONS["draft"].parse(wanted.argument or following, "Drafting")
        await self.configure(draft=mode)
        if chat.reply:
            chat.reply.set_draft(mode)

    async def do_theme(self, _: Wanted) -> None:
        app = self.screen.app
        if app.theme == "plain":
            raise GlmchatError("NO_COLOR is set, so the terminal's own colours are used.")
        app.theme = "light" if app.theme == "dark" else "dark"
        await off_thread(lambda: settings.save({"theme": app.theme}))

    def do_map(self, _: Wanted) -> None:
        self.screen.app.push_screen(MapScreen(self.screen.seen))

    def do_help(self, _: Wanted) -> None:
        self.screen.app.push_screen(HelpScreen())

    def do_quit(self, _: Wanted) -> None:
        self.screen.app.exit()


def _word(is_on: bool) -> str:
    return "on" if is_on else "off"
