"""Requests that pass the body's checks and reach the engine, however odd their free-form parts."""

from hypothesis import given
from hypothesis import strategies as st

KEYWORDS = (
    "type properties required items enum const anyOf allOf $ref $defs pattern minimum x-guidance"
)
WORDS = ["object", "string", "array", "integer", "#", "#/$defs/type", "(", "</think>", "<|user|>"]

texts = st.sampled_from(WORDS) | st.text(max_size=8)
scalars = texts | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30)
keys = st.sampled_from(KEYWORDS.split())
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4
)
schemas = st.dictionaries(keys, values, max_size=2)
calls = st.builds(lambda text: [{"function": {"name": text, "arguments": "{}"}}], texts)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": texts},
    optional={"reasoning_content": texts, "tool_calls": calls},
)
odd_fields = {
    "tools": schemas.map(
        lambda s: [{"type": "function", "function": {"name": "f", "parameters": s}}]
    ),
    "tool_choice": st.sampled_from(["none", "required"]),
    "response_format": schemas.map(lambda s: {"type": "json_schema", "json_schema": {"schema": s}}),
    "chat_template_kwargs": st.dictionaries(
        st.sampled_from(["tools", "messages", "reasoning_effort", "clear_thinking"]), values
    ),
    "grammar": texts.map("root ::= {}".format),
    "continue_final_message": st.just(True),
    "thinking_token_budget": st.integers(0, 2),
    "stop": st.lists(texts, max_size=2),
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(-1, 2**31 - 1),
    "min_p": st.floats(0, 1),
    "seed": st.integers(-(2**63), 2**64 - 1),
    "degen_window": st.integers(0, 2**31 - 1),
    "logprobs": st.just(True),
}
names = st.sets(st.sampled_from(sorted(odd_fields)), max_size=5).map(sorted)
bodies = names.flatmap(lambda some: st.fixed_dictionaries({n: odd_fields[n] for n in some}))


@given(st.lists(messages, min_size=1, max_size=3), bodies)
def test_a_request_is_answered_or_refused_and_never_fails(tiny, conversation, fields):
    response = tiny.post(messages=conversation, max_tokens=5, **fields)
    assert response.status_code in (200, 400), response.text
