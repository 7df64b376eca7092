"""Sending, and what can be done to a message."""

from functools import partial

from glmchat.errors import GlmchatError
from glmchat.store.records import Turn
from glmchat.ui.actions import Wanted
from glmchat.ui.background import off_thread
from glmchat.ui.composer.attachments import Attachment, typed_path
from glmchat.ui.figures import counted
from glmchat.ui.handlers import Handler
from glmchat.ui.transcript.blocks import MessageBlock
from glmchat.ui.transcript.markdown import code_blocks


class Messages(Handler):
    _editing: Turn | None = None
    _set_aside = ""  # what the composer held before that

    async def send(self, text: str) -> None:
        screen, edited = self.screen, self._editing
        try:
            await screen.conversations.take_for_writing()
            chat = screen.current
            if edited:
                chat.resend(edited, text)
                self.give_up_editing()
            else:
                chat.send(text)
        except GlmchatError:
            screen.composer.give_back(text)
            raise
        screen.transcript.action_jump(1)
        await screen.models.offer_if_none()

    def give_up_editing(self) -> bool:
        if was_editing := self._editing is not None:
            self._editing = None
            self.screen.composer.set_message(self._set_aside)
        return was_editing

    def do_stop(self, _: Wanted) -> None:
        self.screen.current.stop()

    def do_continue(self, _: Wanted) -> None:
        chat = self.screen.current
        chat.check_idle()
        if not chat.chat.can_continue:
            raise GlmchatError("There is no unfinished reply to continue.")
        chat.answer(chat.chat.continue_reply)

    def do_regenerate(self, wanted: Wanted) -> None:
        chat, turn = self.screen.current, self._target(wanted).turn
        chat.answer(partial(chat.chat.regenerate, turn))
        self.screen.composer.focus()
        self.screen.transcript.action_jump(1)

    def do_edit(self, wanted: Wanted) -> None:
        chat, composer = self.screen.current, self.screen.composer
        chat.check_idle()
        path = chat.conversation.tree.path(self._target(wanted).turn.id)
        self.give_up_editing()
        self._editing = next((turn for turn in reversed(path) if turn.role == "user"), None)
        if self._editing:
            self._set_aside = composer.message
            composer.set_message(self._editing.content, "Editing · Esc cancels")
            composer.focus()

    async def do_previous(self, wanted: Wanted) -> None:
        await self._step_version(wanted, -1)

    async def do_next(self, wanted: Wanted) -> None:
        await self._step_version(wanted, 1)

    def do_copy(self, wanted: Wanted) -> None:
        self._copy(self._target(wanted).turn.content)

    def do_code(self, wanted: Wanted) -> None:
        blocks = code_blocks(self._target(wanted).turn.content)
        if not blocks:
            raise GlmchatError("That message has no code block.")
        by_number = {str(number): code for number, code in enumerate(blocks, 1)}
        if (code := by_number.get(wanted.argument or str(len(blocks)))) is None:
            raise GlmchatError(f"That message has {counted(len(blocks), 'code block')}.")
        self._copy(code)

    def do_clip(self, wanted: Wanted) -> None:
        self._copy(wanted.argument)

    def do_fold(self, wanted: Wanted) -> None:
        """With no message chosen, all follow the last."""
        transcript, target = self.screen.transcript, self._target(wanted)
        is_unfolded = not target.is_unfolded
        is_aimed = wanted.turn is not None or transcript.chosen is not None
        for block in [target] if is_aimed else transcript.messages:
            block.is_unfolded = is_unfolded
        transcript.redraw()

    def do_latest(self, _: Wanted) -> None:
        self.screen.transcript.action_jump(1)

    async def do_attach(self, wanted: Wanted) -> None:
        if not wanted.argument:
            self.screen.composer.begin("/attach ")
            return
        file = await off_thread(lambda: Attachment.read(typed_path(wanted.argument)))
        self.screen.composer.attach(file)

    def do_detach(self, _: Wanted) -> None:
        self.screen.composer.detach()

    def do_editor(self, _: Wanted) -> None:
        self.screen.composer.edit_outside()

    def _target(self, wanted: Wanted) -> MessageBlock:
        """The message that was clicked, or else the chosen one, or else the last."""
        transcript = self.screen.transcript
        if not (messages := transcript.messages):
            raise GlmchatError("There is no message yet.")
        clicked = next((block for block in messages if block.turn.id == wanted.turn), None)
        return clicked or transcript.chosen or messages[-1]

    async def _step_version(self, wanted: Wanted, by: int) -> None:
        chat, transcript, target = self.screen.current, self.screen.transcript, self._target(wanted)
        chat.check_no_reply()
        path = chat.conversation.tree.path(target.turn.id)
        forks = [turn for turn in path if len(chat.conversation.versions(turn)) > 1]
        if not forks:
            raise GlmchatError("There is only this version. /regenerate and /edit make others.")
        versions = chat.conversation.versions(forks[-1])
        if 0 <= (at := versions.index(forks[-1]) + by) < len(versions):
            await off_thread(lambda: chat.conversation.select(versions[at]))
            transcript.update(chat.blocks())
            if transcript.has_focus:
                transcript.choose(next(b for b in transcript.messages if b.turn is versions[at]))

    def _copy(self, text: str) -> None:
        self.screen.app.copy_to_clipboard(text)
        self.tell(f"Copied {counted(len(text.splitlines()), 'line')}.")
