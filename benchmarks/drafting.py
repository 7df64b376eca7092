"""Decode the starter with `--draft off` and `--draft auto` in turn, and print the speeds.

    python benchmarks/drafting.py [--ram-slots 192] [--rounds 3] [--tokens 200] [edit] [prose]

The starter has 768 experts, so 192 slots cache a quarter of them.
"""

import argparse
import statistics

import glmchat

FILE = '''\
def read_stock(path):
    """Read lines of name,count,price into a list of items."""
    items = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} needs three fields")
            name, count, price = fields
            items.append({"name": name, "count": int(count), "price": float(price)})
    return items


def total_value(items):
    return sum(item["count"] * item["price"] for item in items)


def running_low(items, limit=5):
    return sorted(item["name"] for item in items if item["count"] < limit)
'''
TASKS = {
    "edit": f"```python\n{FILE}```\nRepeat this file, renaming read_stock to load_stock.",
    "prose": "Tell a long story about a lighthouse keeper.",
}


def reply(model, task, draft, tokens):
    messages = [{"role": "user", "content": TASKS[task]}]
    return list(model.chat(messages, draft=draft, max_tokens=tokens, temperature=0))[-1]


def speed(finished):
    return (finished.completion_tokens - 1) / finished.decode_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--ram-slots", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200)
    given = parser.parse_args()
    with glmchat.load("starter", device="cpu", ram_slots=given.ram_slots) as model:
        for task in given.tasks:
            reply(model, task, "off", 30)  # reads the prompt and fills the cache
            ratios = []
            for _ in range(given.rounds):
                off, auto = (reply(model, task, draft, given.tokens) for draft in ("off", "auto"))
                assert auto.token_ids == off.token_ids
                ratios.append(speed(auto) / speed(off))
                print(
                    f"{task}: off {speed(off):.1f} tok/s, auto {speed(auto):.1f}; "
                    f"{auto.accepted} of {auto.drafted} drafts kept, "
                    f"{auto.completion_tokens / auto.forwards:.2f} tokens a forward",
                    flush=True,
                )
            print(f"{task}: auto is {statistics.median(ratios):.2f} times as fast (median)")


if __name__ == "__main__":
    main()
