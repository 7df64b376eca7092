"""The settings dialog: it refuses what the model cannot use, and applies and saves the rest."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from textual.screen import Screen

from glmchat import settings
from glmchat.checkpoint.downloading.presets import find_preset, is_on_disk
from glmchat.errors import GlmchatError
from glmchat.options import (
    OPTIONS,
    AppOptions,
    ClientOptions,
    ModelOptions,
    OptionError,
    ReplyOptions,
    names_in,
)
from glmchat.ui.actions import ActionRequested
from glmchat.ui.background import off_thread
from glmchat.ui.chat_layout import ChatLayout
from glmchat.ui.chat_state import ChatState
from glmchat.ui.handlers.base import Handler
from glmchat.ui.handlers.models import ModelHandler
from glmchat.ui.screens.settings import SettingsScreen


class SettingsHandler(Handler):
    def __init__(
        self, screen: Screen[None], state: ChatState, ui: ChatLayout, models: ModelHandler
    ) -> None:
        super().__init__(screen, state, ui)
        self._models = models

    async def do_settings(self, _: ActionRequested) -> None:
        launch = self.launch
        groups = (self.state.current.chat.options, launch.model, launch.client, launch.appearance)
        values = {name: value for group in groups for name, value in asdict(group).items()}
        if not (changes := await self.ask(SettingsScreen(values, self._check))):
            return
        launch.flags = {name: value for name, value in launch.flags.items() if name not in changes}
        if reply := _options_in(ReplyOptions, changes):
            await self.state.set_reply_options(**reply)
        if app := _options_in(AppOptions, changes):
            launch.appearance = replace(launch.appearance, **app)
        if len(reply) + len(app) < len(changes):
            launch.model = replace(launch.model, **_options_in(ModelOptions, changes))
            launch.client = replace(launch.client, **_options_in(ClientOptions, changes))
            await self._models.load_again()
        await off_thread(lambda: settings.save(changes))
        variables = ", ".join(filter(os.environ.get, (OPTIONS[name].variable for name in changes)))
        overruled = f" At the next start, {variables} will override them." * bool(variables)
        self.tell(f"The settings are saved.{overruled}")

    def _check(self, changes: Mapping[str, Any]) -> None:
        """Raise OptionError for a value with which the model would not load or answer."""
        info, max_seq = self.state.stats.info, None
        if info and (effort := changes.get("effort")) and effort not in info.efforts:
            if info.efforts:
                choices = f"Choose from: {', '.join(info.efforts)}."
                raise OptionError("effort", f"This model has no effort {effort!r}. {choices}")
            if info.device != "remote":  # another kind of server does not say which it has
                raise OptionError("effort", "This model has no effort levels. Try think_budget.")
        budgets = _options_in(ModelOptions, changes)
        if budgets and not self.launch.client.connect:
            held = self.state.stats.readings.latest
            options = replace(self.launch.model, **budgets)
            try:
                max_seq = _planned_max_seq(
                    options, (held.vram_bytes, held.ram_bytes) if held else (0, 0)
                )
            except GlmchatError as error:
                named = (name for name in budgets if OPTIONS[name].flag in str(error))
                problem = str(error).replace("--max-seq", "max_seq").replace("--", "")
                raise OptionError(next(named, next(iter(budgets))), problem) from None
        max_seq = max_seq or (info.max_seq if info else None)
        max_tokens = changes.get("max_tokens", self.state.current.chat.options.max_tokens)
        if max_seq and max_tokens and max_tokens >= max_seq:
            problem = f"max_tokens must be below the context length, {max_seq:,}, to leave room."
            raise OptionError("max_tokens", problem)


def _planned_max_seq(options: ModelOptions, held: tuple[int, int]) -> int | None:
    """Give None if the model's shape is not known here. Raise if it would not load."""
    from glmchat.checkpoint.status import model_status
    from glmchat.doctor.forecast import plan_replacement
    from glmchat.experts.mirrors import require_folders
    from glmchat.models.blueprint import Blueprint

    require_folders(options.mirror)
    if not (find_preset(options.model) or is_on_disk(options.model)):
        return None
    source = model_status(options.model, options.exact).source
    return plan_replacement(Blueprint(source, options), options, held).max_seq


def _options_in(group: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in names_in(group) if name in values}
