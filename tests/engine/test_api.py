import subprocess
import sys

import numpy as np
import pytest

import glmchat
from tests.fixtures.random_models import random_model
from tests.fixtures.recorded import TINY_GLM

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(device):
    with glmchat.load(TINY_GLM, device=device, ram="4G", temperature=0) as model:
        yield model


def test_importing_loads_nothing_heavy():
    code = "import glmchat, sys; glmchat.GlmchatError; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_exists():
    assert [getattr(glmchat, name).__name__ for name in glmchat.__all__] == glmchat.__all__
    assert not hasattr(glmchat, "Engine")


def test_chat_streams_events(model):
    events = list(model.chat(HI, max_tokens=40))
    text = "".join(event.content for event in events if isinstance(event, glmchat.Delta))
    assert isinstance(events[0], glmchat.Started)
    assert text == events[-1].content == "Hello! How can I help?"
    assert events[-1].reasoning
    assert not list(model.chat(HI, no_think=True))[-1].reasoning


def test_closing_the_events_cancels_the_reply(model):
    events = model.chat([{"role": "user", "content": "Sing forever."}])
    events.close()
    assert list(events)[-1].finish_reason == "cancelled"


def test_a_misspelled_option_is_refused_with_the_right_name(model):
    with pytest.raises(glmchat.GlmchatError, match="max_tokens"):
        model.chat(HI, max_token=3)
    with pytest.raises(glmchat.GlmchatError, match="ram_slots"):
        glmchat.load(TINY_GLM, ram_slot=3)


def test_logits_need_no_tokenizer_and_chat_names_the_missing_file(device):
    with glmchat.load(random_model("olmoe"), device=device, exact=True, ram_slots=4) as model:
        logits = model.logits([1, 2, 3])
        assert (logits.shape, logits.dtype) == ((3, 100), np.float32)
        np.testing.assert_allclose(model.logits(np.array([1, 2])), logits[:2], atol=1e-4)
        with pytest.raises(glmchat.GlmchatError, match="100 is no token id"):
            model.logits([100])
        with pytest.raises(glmchat.GlmchatError, match=r"no tokenizer\.json"):
            model.chat(HI)
