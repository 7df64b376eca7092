"""The main screen: it lays the regions out, keeps them current, and hands actions to handlers."""

import asyncio
from collections.abc import Awaitable, Callable
from time import thread_time

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container, Horizontal, Vertical
from textual.screen import Screen

from glmchat.store.library import Library
from glmchat.ui.actions import ACTIONS, Wanted
from glmchat.ui.activity import Activity
from glmchat.ui.bars import KeyBar, TitleBar
from glmchat.ui.composer.attachments import title_of
from glmchat.ui.composer.suggestions import Suggestions
from glmchat.ui.composer.view import Composer
from glmchat.ui.compositor import WatchfulCompositor
from glmchat.ui.handlers.conversations import Conversations
from glmchat.ui.handlers.messages import Messages
from glmchat.ui.handlers.models import Models
from glmchat.ui.handlers.switches import Switches
from glmchat.ui.launch import Launch
from glmchat.ui.open_chat import Change, OpenChat
from glmchat.ui.panels.view import Instrument, Observations, Panels, Ticker
from glmchat.ui.panels.watcher import Observed
from glmchat.ui.problems import explain
from glmchat.ui.sidebar import Sidebar
from glmchat.ui.transcript.view import Transcript

_FRAME_S = 0.1  # between redraws of a reply
_FRAME_SHARE = 0.04  # of the time; a costly block, such as a long table, is redrawn less often
_LONG_REPLY_S = 15
_BROWSING_KEYS = "↑↓ choose · c copy · y code · e edit · r redo · b branch · ←→ version · Esc"


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Composer"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (170, "-wide")]
    BINDINGS = [
        *(
            Binding(action.key, f"do('{action.name}')", priority=True)
            for action in ACTIONS.values()
            if action.key not in ("", "escape")
        ),
        Binding("escape", "back"),
        Binding("pageup", "turn_page(-1)", priority=True),
        Binding("pagedown", "turn_page(1)", priority=True),
    ]

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self._compositor = WatchfulCompositor()
        self.launch = launch
        self.library = Library(launch.client.sessions_dir)
        self.seen = Observations()
        self.sidebar, self.transcript = Sidebar(self.library), Transcript()
        self._suggestions = Suggestions()
        self.composer = Composer(self._suggestions)
        self.panels, self.ticker = Panels(self.seen), Ticker(self.seen)
        self.engine_column = Container(self.panels, id="engine")
        self._title_bar, self._key_bar, self._activity = TitleBar(), KeyBar(), Activity()
        self.models, self.switches = Models(self), Switches(self)
        self.conversations, self.messages = Conversations(self), Messages(self)
        self._one_at_a_time = asyncio.Lock()
        self._is_frame_due, self._frame_s = False, _FRAME_S

    @property
    def current(self) -> OpenChat:
        return self.conversations.current

    def compose(self) -> ComposeResult:
        self.switches.fit_regions(self.app.size.width)
        yield self._title_bar
        with Horizontal(id="columns"):
            yield self.sidebar
            with Vertical():
                yield self.ticker
                yield Container(self.transcript, self._suggestions, id="page")
                yield from (self._activity, self.composer)
            yield self.engine_column
        yield self._key_bar

    def on_mount(self) -> None:
        self.show_state()
        self.perform(self.conversations.open_first)
        self.call_after_refresh(self.perform, self.models.start)

    def on_unmount(self) -> None:
        self.models.stop()
        self.conversations.close_all()

    def perform(self, work: Callable[[], Awaitable[None] | None]) -> None:
        """Run in the order asked for, and without holding up the screen."""

        async def run() -> None:
            async with self._one_at_a_time:
                try:
                    await (work() or asyncio.sleep(0))
                except Exception as error:
                    self.notify(explain(error), severity="error", markup=False, timeout=8)
                self.show_state()

        self.run_worker(run())

    def method_for(self, action: str) -> Callable[[Wanted], Awaitable[None] | None]:
        handlers = self.messages, self.conversations, self.switches, self.models
        name = f"do_{action}"
        return next(getattr(handler, name) for handler in handlers if hasattr(handler, name))

    def on_wanted(self, wanted: Wanted) -> None:
        self.perform(lambda: self.method_for(wanted.name)(wanted))

    def action_do(self, name: str) -> None:
        self.on_wanted(Wanted(name))

    def action_back(self) -> None:
        """Esc leaves the nearest thing there is to leave."""
        if not self.composer.has_focus:
            self.composer.focus()
        elif not (self.composer.dismiss_suggestions() or self.messages.give_up_editing()):
            self.current.stop()

    def action_turn_page(self, direction: int) -> None:
        if self.sidebar.has_focus_within:
            self.sidebar.chats.action_step(8 * direction)
        else:
            self.transcript.scroll_lines(direction * max(self.transcript.size.height - 2, 1))

    def on_composer_sent(self, sent: Composer.Sent) -> None:
        self.perform(lambda: self.messages.send(sent.text))

    def on_observed(self, observed: Observed) -> None:
        if observed.responder is self.models.responder:
            self.seen.add(observed)
            for view in self.app.screen.query(Instrument):
                view.redraw()

    def on_resize(self, event: events.Resize) -> None:
        self.switches.fit_regions(event.size.width)
        self.show_state()

    def on_screen_resume(self) -> None:
        """Under a dialog nothing streams, since each change would repaint the whole screen."""
        self._draw_frame()
        for view in self.query(Instrument):
            view.redraw()

    def on_descendant_focus(self) -> None:
        self.show_state()

    def chat_changed(self, chat: OpenChat, change: Change) -> None:
        if not self.is_running or chat not in self.conversations.open.values():
            return
        if change == "text":
            if chat is self.current and self.is_active and not self._is_frame_due:
                self._is_frame_due = True
                self.set_timer(self._frame_s, self._draw_frame)
            return
        was_long = change == "finished" and chat.seconds_taken > _LONG_REPLY_S
        if was_long and self.launch.look.bell == "on":
            self.app.bell()
        self.sidebar.mark(chat.conversation, is_current=chat is self.current)
        if change != "blocks":
            self.conversations.after_reply(chat, is_finished=change == "finished")
        self.models.look_now()
        if chat is self.current:
            self.transcript.update(chat.blocks())
            self.show_state()

    def _draw_frame(self) -> None:
        self._is_frame_due = False
        began = thread_time()
        self.current.catch_up()
        self.transcript.redraw()
        self._frame_s = min(max((thread_time() - began) / _FRAME_SHARE, _FRAME_S), 5 * _FRAME_S)

    def show_state(self) -> None:
        current = self.current
        title = title_of(current.conversation.title) or "New conversation"
        warning = "not saved" if current.conversation.save_error else ""
        warning = warning if current.conversation.is_writable else "read-only"
        self._title_bar.show(title, warning, *self.models.description)
        self._key_bar.show(self.switches.states)
        self.panels.show_context(current.tokens_at_rest)
        tasks = [task for task in (self.models.task, current.task) if task]
        hint = "Esc stops" if current.task else ""
        self._activity.show(tasks, _BROWSING_KEYS if self.transcript.has_focus else hint)
