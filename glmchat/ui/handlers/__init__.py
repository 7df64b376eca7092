"""What the actions do. Each class has a `do_NAME` method for some rows of the table of actions."""

from typing import TYPE_CHECKING, TypeVar

from glmchat.textfiles import harmless
from glmchat.ui.screens.dialogs import Dialog

if TYPE_CHECKING:
    from glmchat.ui.screens.chat import ChatScreen

T = TypeVar("T")


class Handler:
    def __init__(self, screen: "ChatScreen") -> None:
        self.screen, self.launch = screen, screen.launch

    async def ask(self, dialog: Dialog[T]) -> T | None:
        return await self.screen.app.push_screen_wait(dialog)

    def tell(self, text: str) -> None:
        self.screen.notify(harmless(text), markup=False, timeout=4)
