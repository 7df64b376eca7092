"""The field `prefer_cached`, over the real engine with few slots."""

from contextlib import closing

import pytest

from glmchat.engine.messages import Request
from glmchat.engine.running.thread import Engine
from glmchat.options import ModelOptions, ReplyOptions
from tests.fixtures.recorded import TINY_GLM
from tests.server.served import user


def test_every_protocol_marks_its_reply_and_others_stay_exact(serve, connect):
    options = ModelOptions(str(TINY_GLM), "cpu", threads=1, ram_slots=8, max_seq=512)
    with closing(Engine(options)) as engine:
        defaults = ReplyOptions(prefer_cached="mild", draft="off")  # drafts leave too few steps
        api = serve(engine, defaults=Request(options=defaults))

        def sing(setting):
            fields = {"temperature": 0, "max_tokens": 60, "logprobs": True}
            reply = api.chat("Sing forever.", **fields, extra_body={"prefer_cached": setting})
            return reply.choices[0].logprobs, reply.glmchat["finished"]["prefer_cached"]

        plain, biased, again = sing("off"), sing(1), sing("off")
        assert plain == again and plain[0] != biased[0]
        assert (plain[1], biased[1]) == (0, 1)
        for is_streamed in False, True:
            response = api.respond(is_streamed=is_streamed, extra_body={"prefer_cached": "strong"})
            assert response.glmchat["finished"]["prefer_cached"] == 0.1
        assert api.message().glmchat["finished"]["prefer_cached"] == 0.03
        assert list(connect(api.url).submit(Request(user("Hi"))))[-1].prefer_cached == 0


@pytest.mark.parametrize("value", ["loud", 11, True, {}])
def test_a_bad_value_is_refused(api, value):
    response = api.post(messages=user("Hi"), prefer_cached=value)
    assert response.status_code == 400 and response.json()["error"]["param"] == "prefer_cached"
