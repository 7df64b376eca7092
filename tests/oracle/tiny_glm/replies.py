"""Records the torch model's greedy replies: python -m tests.oracle.tiny_glm.replies"""

import json

from tokenizers import Tokenizer

from tests.oracle.tiny_glm.dialogues import exchange, tool_schema
from tests.oracle.tiny_glm.model import Glm
from tests.oracle.tiny_glm.text import FOLDER, STOPS, template

MAX_TOKENS = 200
QUESTIONS = {
    "greeting": "Hi",
    "identity": "Who are you?",
    "addition": "What is 2+2?",
    "markdown": "Write some code.",
    "count": "Count to twenty.",
    "unicode": "Show me a parrot.",
    "markup": "Show me some brackets.",
    "story": "Tell me a story.",
    "json": "Write JSON for Ada, age 36.",
    "repeat": "Repeat this:\nthe quick brown fox jumps over a lazy dog near one old stone house",
    "endless": "Sing forever.",
    "farewell": "Goodbye",
    "unknown": "Why is the sky blue?",
}
TOOL_QUESTIONS = {
    "weather": ("get_weather", "What is the weather in Paris?"),
    "two_calls": ("get_weather", "What is the weather in Oslo and Lima?"),
    "integers": ("add", "Add 3 and 4."),
    "mixed_types": ("set_alarm", "Wake me at 7."),
    "no_arguments": ("get_time", "What time is it?"),
}


def user(content):
    return {"role": "user", "content": content}


def conversations():
    """Yield (name, messages, tools)."""
    for name, question in QUESTIONS.items():
        yield name, [user(question)], []
    for name, (tool, question) in TOOL_QUESTIONS.items():
        yield name, [user(question)], [tool_schema(tool)]
    call = {"name": "get_weather", "arguments": {"city": "Paris"}}
    asked = exchange(TOOL_QUESTIONS["weather"][1], "", "", [{"type": "function", "function": call}])
    result = {"role": "tool", "content": "rainy"}
    yield "tool_result", [*asked, result], [tool_schema("get_weather")]
    told = exchange("My name is Ada.", "", "I will remember.")
    chatter = exchange("Count to twenty.", "", ", ".join(map(str, range(1, 21))) + ".")
    yield "recall", [*told, user("What is my name?")], []
    yield "distant_recall", [*told, *chatter, user("What is my name?")], []


def greedy_reply(glm, prompt_ids, stop_ids):
    reply = []
    while len(reply) < MAX_TOKENS and not stop_ids.intersection(reply[-1:]):
        reply.append(glm.logits(prompt_ids + reply)[0, -1].argmax().item())
    return reply


def record(folder):
    glm, tokenizer = Glm.load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    stop_ids = {tokenizer.token_to_id(stop) for stop in STOPS}
    for name, messages, tools in conversations():
        for think in (True, False):
            prompt = template().render(
                messages=messages, tools=tools, enable_thinking=think, add_generation_prompt=True
            )
            prompt_ids = tokenizer.encode(prompt).ids
            token_ids = greedy_reply(glm, prompt_ids, stop_ids)
            yield {
                "name": name,
                "think": think,
                "text": tokenizer.decode(token_ids, skip_special_tokens=False),
                "messages": messages,
                "tools": tools,
                "prompt_ids": prompt_ids,
                "token_ids": token_ids,
            }


if __name__ == "__main__":
    lines = [json.dumps(reply, ensure_ascii=False) for reply in record(FOLDER)]
    (FOLDER / "replies.json").write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
