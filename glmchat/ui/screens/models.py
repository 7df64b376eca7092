"""The model chooser: presets and models found here, each with a forecast, and a field."""

from dataclasses import dataclass, replace
from functools import partial

from textual import work
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from glmchat.checkpoint.downloading.presets import (
    PRESETS,
    USABLE_TOK_S,
    Preset,
    find_preset,
    is_on_disk,
    recommend,
)
from glmchat.checkpoint.inventory.local_model import LocalModel
from glmchat.engine.messages import Telemetry
from glmchat.options import ModelOptions
from glmchat.textfiles import one_line
from glmchat.ui.background import off_thread
from glmchat.ui.problems import explain
from glmchat.ui.screens.dialogs import Dialog, plain
from glmchat.units import format_size

_FIRST_RUN = "glmchat needs a model. The starter runs anywhere, and F9 changes it later."
_WAITING = plain("Working out what to expect here…", "$muted")
_LABEL_WIDTH = 120


@dataclass
class _Card:
    name: str  # what --model takes
    label: str
    facts: str
    description: str
    is_current: bool
    forecast: Content = _WAITING
    is_recommended: bool = False


class ModelScreen(Dialog[str]):
    AUTO_FOCUS = "OptionList"

    def __init__(self, options: ModelOptions, loaded: Telemetry | None, is_first_run: bool) -> None:
        heading = "Welcome to glmchat" if is_first_run else "Models"
        super().__init__(heading, "Enter choose · Tab another model · Esc close")
        self._options, self._is_first_run = options, is_first_run
        self._is_loaded = loaded is not None
        self._memory_in_use = (loaded.vram_bytes, loaded.ram_bytes) if loaded else (0, 0)
        self._cards = {name: _preset_card(one, options.model) for name, one in PRESETS.items()}

    def body(self) -> ComposeResult:
        if self._is_first_run:
            yield Static(_FIRST_RUN, id="greeting")
        yield Static(plain("Finding the best preset for this machine…", "$muted"), id="advice")
        yield OptionList(*map(self._option, self._cards.values()))
        other = "" if find_preset(self._options.model) else self._options.model
        field = Input(
            other, placeholder="Or a folder, a GGUF file or a Hugging Face id", compact=True
        )
        field.cursor_blink = False
        yield field

    def on_mount(self) -> None:
        current = find_preset(self._options.model)
        self.query_one(OptionList).highlighted = list(PRESETS).index(current.name) if current else 0
        self._fill_in()

    @work
    async def _fill_in(self) -> None:
        """The highlight never moves, since Enter may be pressed at any moment."""
        try:
            models = await off_thread(_other_models)
        except Exception as error:
            models = []
            self.notify(explain(error), severity="error", markup=False)
        found = [_found_card(model, self._options.model) for model in models]
        self._add_found(found)
        speeds = {name: await self._add_forecast(self._cards[name]) for name in PRESETS}
        self._advise({name: tok_s for name, tok_s in speeds.items() if tok_s is not None})
        for card in found:
            await self._add_forecast(card)

    def _add_found(self, cards: list[_Card]) -> None:
        if cards:
            heading = Option(plain("Also on this machine\n", "bold $accent"), disabled=True)
            self.query_one(OptionList).add_options([heading, *map(self._option, cards)])
            note = f"{len(cards)} more found on this machine, below the presets."
            self.query_one(".dialog").mount(Static(note, id="found"), after="#advice")

    async def _add_forecast(self, card: _Card) -> float | None:
        options = replace(self._options, model=card.name)
        tok_s, summary = await off_thread(partial(_try_forecast, options, self._memory_in_use))
        if tok_s is None:
            card.forecast = plain("✗ Cannot run: ", "$error") + plain(summary, "$muted")
        else:
            card.forecast = plain(f"✓ Fits: {summary}", "$success")
        self._redraw(card)
        return tok_s

    def _advise(self, tok_s: dict[str, float]) -> None:
        advice = plain("No preset can run here. Each says why.", "$warning")
        if preset := recommend(tok_s):
            is_usable = tok_s[preset.name] >= USABLE_TOK_S
            reason = f"best that reaches {USABLE_TOK_S} tok/s" if is_usable else "fastest"
            cost = " Two bits cost quality: see its entry." * preset.name.endswith("-q2")
            label = (preset.label, "bold")
            advice = Content.assemble("Recommended here: ", label, f", the {reason}.{cost}")
            self._cards[preset.name].is_recommended = True
            self._redraw(self._cards[preset.name])
        self.query_one("#advice", Static).update(advice)

    def _option(self, card: _Card) -> Option:
        return Option(self._prompt(card), card.name)

    def _redraw(self, card: _Card) -> None:
        self.query_one(OptionList).replace_option_prompt(card.name, self._prompt(card))

    def _prompt(self, card: _Card) -> Content:
        return Content.assemble(
            (card.label, "bold"),
            ("  small demo model" * (card.name == "starter"), "$warning"),
            ("  recommended" * card.is_recommended, "bold $accent"),
            ("  loaded" * (self._is_loaded and card.is_current), "bold $success"),
            (f"  {card.facts}\n", "$muted"),
            f"{card.description}\n",
            card.forecast,
            "\n",
        )

    def on_option_list_option_selected(self, chosen: OptionList.OptionSelected) -> None:
        self.dismiss(chosen.option_id)

    def on_input_submitted(self, typed: Input.Submitted) -> None:
        if name := typed.value.strip():
            self.dismiss(name)


def _preset_card(preset: Preset, current: str) -> _Card:
    size = format_size(preset.download_bytes)
    state = f"{size}, on disk" if is_on_disk(preset.name) else f"{size} to download"
    is_current = preset is find_preset(current)
    facts = f"{preset.name} · {state}"
    return _Card(preset.name, preset.label, facts, preset.description, is_current)


def _found_card(model: LocalModel, current: str) -> _Card:
    label = one_line(model.label or model.name, _LABEL_WIDTH)
    facts = f"{model.owner} · {format_size(model.size_bytes)}"
    place = model.path if model.path.is_dir() else model.path.parent
    return _Card(model.name, label, facts, one_line(f"In {place}"), model.is_named(current))


def _other_models() -> list[LocalModel]:
    """Return the complete models on this machine that are not presets."""
    from glmchat.checkpoint.inventory.downloaded import own_models
    from glmchat.checkpoint.inventory.found import found_models
    from glmchat.models.families import describe

    own = own_models()
    models = [*own, *found_models(describe, own)]
    return [model for model in models if not (model.preset or model.missing_bytes)]


def _try_forecast(options: ModelOptions, held: tuple[int, int]) -> tuple[float | None, str]:
    try:
        return _forecast(options, held)
    except Exception as error:
        return None, explain(error)


def _forecast(options: ModelOptions, held: tuple[int, int]) -> tuple[float | None, str]:
    from glmchat.doctor.forecast import forecast

    expected = forecast(options, held)
    return expected.tok_s, expected.summary
