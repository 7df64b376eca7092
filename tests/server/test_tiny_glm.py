"""The official client, our server, the real engine and a trained model."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.fixtures.recorded import TINY_GLM
from tests.oracle.tiny_glm.dialogues import tool_schema
from tests.server.served import user

GREEDY = {"temperature": 0, "max_tokens": 200}


@pytest.mark.parametrize("question", ["Hi", "Show me a parrot."])
def test_the_streamed_reply_is_the_whole_one(tiny, question):
    whole = tiny.chat(question, **GREEDY)
    message = whole.choices[0].message
    *chunks, last = tiny.chat(
        question, **GREEDY, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    for part in ("content", "reasoning_content"):
        assert "".join(delta.get(part) or "" for delta in deltas) == getattr(message, part) != ""
    assert "\ufffd" not in message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens - 2


def test_thinking_can_be_switched_off(tiny):
    reply = tiny.chat("What is 2+2?", **GREEDY, reasoning_effort="none")
    assert reply.choices[0].message.content == "The answer is 4."
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0


def test_a_tool_round_trip(tiny):
    messages, tools = user("Add 3 and 4."), [tool_schema("add")]
    asked = tiny.chat(messages=messages, tools=tools, **GREEDY).choices[0]
    (call,) = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name) == ("tool_calls", "add")
    assert sorted(json.loads(call.function.arguments).values()) == [3, 4]

    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    answered = tiny.chat(messages=messages, tools=tools, **GREEDY).choices[0]
    assert answered.finish_reason == "stop"
    assert "7" in answered.message.content


@pytest.mark.parametrize(
    ("question", "fields", "count"),
    [
        ("What is the weather in Oslo and Lima?", {}, 2),
        ("What is the weather in Oslo and Lima?", {"parallel_tool_calls": False}, 1),
        ("What is the weather in Paris?", {"tool_choice": "none"}, 0),
    ],
)
def test_the_client_limits_the_calls(tiny, question, fields, count):
    reply = tiny.chat(question, tools=[tool_schema("get_weather")], **fields, **GREEDY)
    assert len(reply.choices[0].message.tool_calls or ()) == count


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "get_time"}}]
)
def test_the_client_forces_a_call(tiny, choice):
    tools = [tool_schema("get_time")]
    reply = tiny.chat("Hi", tools=tools, tool_choice=choice, reasoning_effort="none", **GREEDY)
    assert reply.choices[0].message.tool_calls[0].function.name == "get_time"


def test_a_schema_holds_the_reply(tiny):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    reply = tiny.openai.chat.completions.parse(
        model="any", messages=user("Write JSON for Ada, age 36."), response_format=Person, **GREEDY
    )
    assert reply.choices[0].message.parsed == Person(name="Ada", age=36)


def test_a_bare_prompt_is_completed_with_its_odds(tiny):
    prompt = "[gMASK]<sop><|user|>What is 2+2?<|assistant|><think></think>"
    choice = tiny.complete(prompt, **GREEDY, logprobs=2, stop=" 4").choices[0]
    assert (choice.text, choice.finish_reason) == ("The answer is", "stop")
    assert "".join(choice.logprobs.tokens).startswith(choice.text)
    assert choice.logprobs.token_logprobs[0] == max(choice.logprobs.top_logprobs[0].values()) < 0
    # The client's types forbid the null finish_reason that every chunk but the last must have.
    lenient = tiny.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pieces = lenient.completions.create(model="any", prompt=prompt, **GREEDY, stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == "The answer is 4."


def test_too_many_tokens_get_400_with_all_three_numbers(tiny):
    with pytest.raises(openai.BadRequestError) as refusal:
        tiny.complete([5] * 730, max_tokens=345)
    assert refusal.value.code == "context_length_exceeded"
    assert all(n in refusal.value.message.replace(",", "") for n in ("730", "345", "1024"))


def test_without_max_tokens_the_reply_takes_the_room_left(tiny):
    stops = json.loads((TINY_GLM / "generation_config.json").read_text())["eos_token_id"]
    reply = tiny.complete([5] * 1000, logit_bias={str(token): -100 for token in stops})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 1024)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"999999": 1}},
        {"grammar": "root ::= ("},
        {"tool_choice": "required"},
        {"continue_final_message": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "?"}}}},
    ],
)
def test_what_only_the_engine_can_judge_gets_400(tiny, fields):
    with pytest.raises(openai.BadRequestError):
        tiny.chat(extra_body=fields, stream=True)


def test_concurrent_replies_are_those_given_alone(tiny):
    def ask(question):
        # Prompts that share no prefix are computed alike, whatever was cached before.
        return tiny.complete(question, **GREEDY, logprobs=0).choices[0]

    questions = [
        f"{text}<|assistant|><think>"
        for text in ("Count to twenty.", "Write some code.", "Tell me a story.", "Sing forever.")
    ]
    alone = list(map(ask, questions))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, questions)) == alone
    assert tiny.metric("requests_running") == 0
