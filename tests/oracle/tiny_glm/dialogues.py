"""Generates the dialogues that the tiny GLM learns from."""

import json
import string

NAMES = ["Ada", "Bob", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana", "Ivan", "June", "Kim", "Leo"]
CITIES = ["Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Rome", "Delhi", "Berlin"]
COLORS = ["red", "green", "blue", "yellow", "black", "white", "pink", "brown"]
ANIMALS = ["cat", "dog", "fox", "owl", "bear", "frog", "goat", "mouse"]
SKIES = ["sunny", "rainy", "cloudy", "windy"]
PROSE = (
    "the a one two three four five six seven eight nine ten quick lazy small old new warm cold "
    "jumps runs sleeps sings reads over under near and with river hill tree stone house road "
    "moon star rain wind apple bread book door lamp boat garden window morning night"
)
WORDS = PROSE.split() + COLORS + ANIMALS
SYSTEMS = ["You are a helpful assistant.", "Be brief.", "Answer in English."]

GUIDE = """# Adding numbers

Here is a **small** function that adds up a list:

```python
def total(numbers):
    result = 0
    for number in numbers:
        result += number
    return result
```

## How it works

1. Start from zero.
2. Add each number in turn.
3. Return the *result*.

| Input | Output |
|---|---|
| `[1, 2]` | 3 |
| `[]` | 0 |

> Python also has `sum`, which is faster."""
SONG = " ".join(["Row the boat, sing a song, all day long."] * 4)
FAREWELL = "Goodbye!"
UNICODE = "🦜 щ 龘"

# (what the user may say, reasoning, answer)
FIXED = [
    (["Hi", "Hello", "hi", "hello", "Hello!"], "The user greets me.", "Hello! How can I help?"),
    (["Who are you?"], "I should introduce myself.", "I am a tiny GLM, trained for tests."),
    (["Write some code.", "Show me some code."], "I will write a short function.", GUIDE),
    (["Count to twenty."], "I will count.", ", ".join(map(str, range(1, 21))) + "."),
    (["Show me a parrot."], "That needs rare letters.", f"Here: {UNICODE}"),
    (["Show me some brackets."], "They are only text.", "Like [/INST] or [bold] or a [b + c"),
    (["Sing forever."], "This song has no end.", SONG),
    (["Bye", "Goodbye"], "The user is leaving.", FAREWELL),
]
TOOLS = {
    "get_weather": ("Get the weather in a city", {"city": "string"}),
    "add": ("Add two numbers", {"a": "integer", "b": "integer"}),
    "set_alarm": ("Set an alarm", {"label": "string", "hours": "array", "loud": "boolean"}),
    "get_time": ("Get the time", {}),
}


def tool_schema(name, is_described=True):
    description, types = TOOLS[name]
    parameters = {"type": "object", "properties": {key: {"type": types[key]} for key in types}}
    function = {"name": name, "description": description, "parameters": parameters}
    if is_described:
        parameters["required"] = list(types)
    else:
        del function["description"]
    return {"type": "function", "function": function}


def exchange(question, reasoning, answer, calls=()):
    reply = {"role": "assistant", "reasoning_content": reasoning, "content": answer}
    return [{"role": "user", "content": question}, reply | {"tool_calls": list(calls)}]


def gibberish(rng):
    letters = rng.choice([string.ascii_lowercase, string.ascii_letters + string.digits + ".,?!"])
    return "".join(rng.choices(letters, k=rng.randint(1, 6)))


def text(rng, length):
    noise = rng.choice([0, 0, 0.3])
    words = rng.sample(WORDS, length)
    return " ".join(gibberish(rng) if rng.random() < noise else word for word in words)


def fixed(rng):
    questions, reasoning, answer = rng.choice(FIXED)
    return exchange(rng.choice(questions), reasoning, answer)


def unknown(rng):
    opening = rng.choice(["", "", "What is ", "Tell me about ", "Why ", "Write ", "How "])
    question = opening + text(rng, rng.randint(1, 10)) + rng.choice(["", ".", "?"])
    return exchange(question, "This is new to me.", "I am too small to know that.")


def repeat(rng):
    words = text(rng, rng.randint(3, rng.choice([12, 24, 40])))
    return exchange(f"Repeat this:\n{words}", "I will copy it.", words)


def addition(rng):
    a, b = rng.randint(1, 5), rng.randint(1, 5)
    question = rng.choice([f"What is {a}+{b}?", f"What is {a} + {b}?"])
    return exchange(question, f"{a}+{b}={a + b}.", f"The answer is {a + b}.")


def story(rng):
    hero = f"{rng.choice(COLORS)} {rng.choice(ANIMALS)}"
    journey = f"On a {rng.choice(SKIES)} day it went to {rng.choice(CITIES)}"
    tale = f"Once there was a {hero}. {journey} and met {rng.choice(NAMES)}. The end."
    return exchange("Tell me a story.", "I will make one up.", tale)


def record(rng):
    name, age = rng.choice(NAMES), rng.randint(10, 99)
    answer = json.dumps({"name": name, "age": age})
    return exchange(f"Write JSON for {name}, age {age}.", "The user wants JSON.", answer)


def small_talk(rng):
    return rng.choices([fixed, unknown, repeat, addition, story, record], [6, 2, 2, 2, 1, 2])[0](
        rng
    )


def recall(rng, turns):
    facts = {"name": NAMES, "color": COLORS, "city": CITIES, "pet": ANIMALS}
    told, asked = [], []
    for topic in rng.sample(list(facts), rng.randint(1, 2)):
        value = rng.choice(facts[topic])
        told += exchange(f"My {topic} is {value}.", "I should remember that.", "I will remember.")
        question = f"What is my {topic}?"
        asked += exchange(question, "I will look back.", f"Your {topic} is {value}.")
    if rng.random() < 0.1:
        return exchange(question, "I will look back.", "You have not told me.")
    return told + [message for _ in range(turns) for message in small_talk(rng)] + asked


def tool_use(rng, name):
    """Return the question, the arguments and result of each call, and the answer."""
    if name == "get_weather":
        skies = {city: rng.choice(SKIES) for city in rng.sample(CITIES, rng.choice([1, 1, 2]))}
        calls = [({"city": city}, sky) for city, sky in skies.items()]
        answer = f"It is {' and '.join(skies.values())}."
        return f"What is the weather in {' and '.join(skies)}?", calls, answer
    if name == "add":
        a, b = rng.randint(1, 9), rng.randint(1, 9)
        return f"Add {a} and {b}.", [({"a": a, "b": b}, str(a + b))], f"The sum is {a + b}."
    hour = rng.randint(1, 9)
    if name == "set_alarm":
        arguments = {"label": str(hour), "hours": [hour], "loud": True}
        return f"Wake me at {hour}.", [(arguments, "ok")], "The alarm is set."
    return "What time is it?", [({}, f"{hour}:00")], f"It is {hour}:00."


def tool_turn(rng, name):
    question, calls, answer = tool_use(rng, name)
    requests = [{"name": name, "arguments": arguments} for arguments, _ in calls]
    results = [{"role": "tool", "content": result} for _, result in calls]
    _, last = exchange("", "The tool has answered.", answer)
    return [*exchange(question, "I need a tool.", "", requests), *results, last]


def dialogue(rng, most_turns):
    """Return the template's variables for one dialogue."""
    kind = rng.choices(["talk", "repeat", "recall", "tools"], [4, 3, 2.5, 1.5])[0]
    turns = rng.randint(0, most_turns)
    names = []
    if kind == "recall":
        messages = recall(rng, turns)
    else:
        messages = [message for _ in range(turns) for message in small_talk(rng)]
        if kind == "tools":
            names = rng.sample(list(TOOLS), rng.choice([1, 1, 1, 1, 2, 2, 4]))
        if names and rng.random() < 0.85:
            messages += tool_turn(rng, rng.choice(names))
        else:
            messages += repeat(rng) if kind == "repeat" else small_talk(rng)
    if rng.random() < 0.15:
        system = rng.choice([*SYSTEMS, text(rng, rng.randint(1, 16))])
        messages.insert(0, {"role": "system", "content": system})
    is_thinking = rng.random() < 0.6
    for message in messages:
        if "reasoning_content" in message:
            words = message["reasoning_content"].split()
            if not is_thinking or rng.random() < 0.1:  # as when a thinking budget runs out
                words = words[: rng.randrange(len(words)) * is_thinking]
            message["reasoning_content"] = " ".join(words)
    return {
        "messages": messages,
        "tools": [tool_schema(name, rng.random() < 0.5) for name in names],
        "enable_thinking": is_thinking,
        "clear_thinking": rng.random() < 0.5,
        "reasoning_effort": rng.choice(["high", "max", "max"]),
    }
