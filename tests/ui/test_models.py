import json
import subprocess
import sys
import urllib.request
from dataclasses import replace

import pytest

from glmchat import settings
from glmchat.checkpoint.downloading.presets import PRESETS, recommend
from glmchat.checkpoint.inventory.local_model import LocalModel
from glmchat.cli import main
from glmchat.errors import ContextFullError, GlmchatError
from glmchat.options import ClientOptions, ModelOptions, ReplyOptions, ServerOptions
from glmchat.paths import config_file
from glmchat.store.library import Library
from glmchat.ui.background import off_thread
from tests.fixtures.ggufs import gguf_model
from tests.ui.driving import using
from tests.ui.scripted import Scripted
from tests.ui.test_real_engine import TINY_GLM


async def test_a_message_sent_while_the_model_loads_is_saved_and_then_answered(loads):
    loads.gate.clear()
    async with using() as user:
        await user.enter("Early")
        await user.until(Library().latest)
        assert "loading" in user.screen
        loads.gate.set()
        await user.sees("Hello.")


async def test_switching_closes_the_old_model_and_is_remembered(loads):
    loads.outcomes = old, new = Scripted("Old"), Scripted("New")
    async with using() as user:
        await user.ask("Hi")
        await user.enter("/model /no/such/folder")
        await user.sees("There is no model")
        assert not old.is_closed
        await user.press("f9", "tab")
        await user.enter(TINY_GLM)
        await user.until(lambda: settings.resolve(["model"], {}) == {"model": TINY_GLM})
        await user.ask("Hi")
        assert (user.turns[-1], old.is_closed, new.is_closed) == ("New", True, False)


@pytest.mark.parametrize(
    ("tok_s", "expected"),
    [
        ({"starter": 90, "glm-4.7-flash-q4": 20, "glm-4.7-flash": 5}, "glm-4.7-flash-q4"),
        ({"glm-4.5-air-q4": 12, "glm-5.2-q2": 4.5, "glm-5.2": 1.5}, "glm-5.2-q2"),
        ({"glm-5.2-q2": 15, "glm-5.2": 3}, "glm-5.2"),
        ({"starter": 2, "glm-4.7-flash-q4": 0.5}, "starter"),
        ({}, None),
    ],
)
def test_the_best_preset_of_a_usable_speed_is_recommended(tok_s, expected):
    assert recommend(tok_s) is PRESETS.get(expected)


async def test_another_programs_model_is_listed_as_text_and_loaded(loads):
    path = gguf_model("olmoe")
    loads.found = [LocalModel(str(path), "LM Studio", path, 1 << 30, "[red]a\x1b[2J")]
    async with using(Scripted()) as user:
        await user.press("f9")
        await user.sees("1 more found")
        await user.press("end")
        await user.sees("LM Studio · 1.0 GiB")
        assert "[red]a" in user.screen and "\x1b" not in user.screen
        await user.press("enter")
        await user.until(lambda: loads.options)
    assert loads.options[0].model == str(path)


async def test_a_missing_mirror_leaves_the_old_model_loaded(loads, tmp_path):
    loads.outcomes = (old,) = [Scripted("Old")]
    async with using(model=ModelOptions(mirror=tmp_path / "unplugged")) as user:
        await user.ask("Hi")
        await user.enter(f"/model {TINY_GLM}")
        await user.sees("mounted?")
        assert not old.is_closed


async def test_a_large_download_is_confirmed_first(loads, monkeypatch):
    monkeypatch.setattr("glmchat.ui.handlers.models._bytes_to_download", lambda *_: 400 << 30)
    async with using(Scripted()) as user:
        await user.enter("/model glm-5.2")
        await user.sees("400 GiB")
        await user.press("enter")
        await user.ask("Hi")
        assert not loads.options


async def test_a_model_that_fails_to_load_leaves_the_app_usable(loads):
    loads.outcomes = [GlmchatError("Too little memory."), Scripted()]
    async with using() as user:
        await user.sees("Too little memory.")
        await user.enter("Hi")
        await user.sees("─ Models")
        await user.press("enter")
        await user.sees("Hello.")


async def test_settings_are_checked_applied_and_kept(loads):
    async with using() as user:
        await user.enter("/settings")
        await user.sees("Randomness")
        await user.enter("hot")
        await user.sees("temperature must be")
        await user.press("ctrl+u")
        await user.paste("0.2")
        await user.press(*["up"] * 5)
        await user.enter("4G")
        await user.sees("settings are saved")
        await user.ask("Hi")
        await user.enter("/theme")
        await user.until(lambda: settings.resolve(["theme"], {}))
    kept = settings.resolve(["temperature", "ram", "top_p", "theme"], {})
    assert kept == {"temperature": 0.2, "ram": 4 << 30, "theme": "light"}
    assert loads.options[-1].ram == 4 << 30
    assert loads.outcomes[0].requests[0].options.temperature == 0.2


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("effort", "utmost", "no effort 'utmost'"),
        ("max_seq", "9999999", "beyond the model's"),
        ("max_tokens", "9999999", "below the context length"),
        ("ram", "1M", " ram"),
    ],
)
async def test_settings_that_the_model_cannot_use_are_refused(field, value, cause):
    engine = Scripted()
    engine.info = replace(engine.info, efforts=("high", "max"))
    async with using(engine, model=ModelOptions(TINY_GLM, device="cpu")) as user:
        await user.enter("/settings")
        user.app.screen.query_one(f"#{field}").focus()
        await user.settle()
        await user.enter(value)
        await user.sees(cause)
        await user.press("escape")
        await user.ask("Hi")
    assert not config_file().exists() and engine.requests[0].options == ReplyOptions()


async def test_a_load_that_fails_names_the_origin_of_the_value(loads):
    settings.save({"max_seq": 9})
    loads.outcomes = [GlmchatError("--max-seq 9 is wrong.")]
    async with using(model=ModelOptions(max_seq=9)) as user:
        await user.sees("(max_seq is set in")


@pytest.mark.parametrize("max_seq", [None, 99])
async def test_a_full_context_is_blamed_on_max_seq_only_if_that_is_set(max_seq):
    engine = Scripted(ContextFullError("It is full."))
    async with using(engine, model=ModelOptions(max_seq=max_seq)) as user:
        await user.ask("Hi")
        await user.sees("/rebuild")
        assert ("max_seq" in user.screen) == bool(max_seq)


async def test_a_conversation_offers_to_go_back_to_its_model(loads):
    async with using(model=ModelOptions(TINY_GLM), session="s") as user:
        await user.ask("Hi")
        assert "another model" not in user.screen
    async with using(session="s") as user:
        await user.sees("was with another model")
        await user.click("/switch")
        await user.until(lambda: "another model" not in user.screen and len(loads.options) == 3)
    assert [each.model for each in loads.options] == [TINY_GLM, "starter", TINY_GLM]
    assert not config_file().exists()


async def test_a_model_that_cannot_think_says_so():
    async with using(Scripted(thinking="never")) as user:
        await user.press("f4")
        await user.sees("does not think")
        assert "think n/a" in user.screen


async def test_the_app_serves_its_model_and_another_connects_to_it():
    from tests.engine.fake import scripted_engine

    with scripted_engine("Hm.</think>From afar") as (engine, _):
        async with using(engine, (140, 40), server=ServerOptions(port=0)) as host:
            await host.sees("serving http://127.0.0.1")
            url = host.screen.split("serving ")[1].split()[0]
            with await off_thread(lambda: urllib.request.urlopen(f"{url}/models")) as answer:
                assert json.load(answer)["data"][0]["id"] == "scripted"
            async with using(size=(140, 40), client=ClientOptions(connect=url)) as guest:
                await guest.sees("Decode")  # a rate needs a poll from before the reply
                await guest.ask("Hi")
                for text in ("From afar", "remote", "75% of picks"):
                    await guest.sees(text)
            await host.sees("75% of picks")


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [([], "glmchat ask"), (["--resume", "--session", "a"], "one of"), (["--slots", "2"], "--port")],
)
def test_a_mistaken_start_is_explained(arguments, cure, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == 1
    assert cure in capsys.readouterr().err


def test_the_first_screen_needs_no_engine():
    heavy = {"numba", "tokenizers", "huggingface_hub", "fastapi", "glmchat.engine.running.thread"}
    script = f"import sys, glmchat.ui.app; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
