"""Generate chats in which an assistant uses three tools, into train.jsonl, eval.jsonl and tools.json of a folder."""

import argparse
import json
import random
from pathlib import Path

CITIES = "Athens Berlin Boston Cairo Dublin Lima Lisbon London Madrid Oslo Paris Prague Rome Seoul Tokyo Vienna".split()  # noqa: SIM905
NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Henry", "Irene", "Jack", "Karen", "Leo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
CHORES = ["bread", "eggs", "laundry", "pasta", "rice", "soup", "tea", "workout"]
GREETINGS = ["Hello!", "Hi there.", "Good morning.", "What can you do?", "Who are you?"]
TRAINING = 300
HELD_OUT = 40


def tool(function: str, description: str, **types: str) -> dict:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": function, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "The forecast for a city.", city="string", day="string"),
    tool("book_table", "Reserve a table.", name="string", day="string", guests="integer"),
    tool("set_timer", "Start a timer.", label="string", minutes="integer"),
]

# What the user asks; each call's function, arguments and result; and the closing answer.
Task = tuple[str, list[tuple[str, dict, str]], str]


def weather(rng: random.Random) -> Task:
    cities = rng.sample(CITIES, rng.choice([1, 1, 2]))
    day = rng.choice(DAYS)
    forms = ["What is the weather in {} on {}?", "Will it rain in {} on {}?", "Forecast for {}, {}."]
    skies = [f"{rng.choice(['sunny', 'cloudy', 'rainy'])}, {rng.randrange(2, 35)} degrees" for _ in cities]
    calls = [("get_weather", {"city": city, "day": day}, sky) for city, sky in zip(cities, skies, strict=True)]
    answer = " ".join(f"{city} will be {sky}." for city, sky in zip(cities, skies, strict=True))
    return rng.choice(forms).format(" and ".join(cities), day), calls, answer


def booking(rng: random.Random) -> Task:
    given = {"name": rng.choice(NAMES), "day": rng.choice(DAYS), "guests": rng.randrange(2, 13)}
    forms = [
        "Book a table for {guests} on {day}. The name is {name}.",
        "This is {name}. Can {guests} of us come on {day}?",
        "On {day}, please keep {guests} seats for {name}.",
    ]
    table = f"table {rng.randrange(1, 30)}"
    answer = "{name} has {table} on {day}, for {guests} guests.".format(table=table, **given)
    return rng.choice(forms).format(**given), [("book_table", given, table)], answer


def timer(rng: random.Random) -> Task:
    given = {"label": rng.choice(CHORES), "minutes": rng.randrange(2, 60)}
    forms = ["Set a {label} timer for {minutes} minutes.", "Remind me of the {label} in {minutes} minutes."]
    answer = "Your {label} timer rings in {minutes} minutes.".format(**given)
    return rng.choice(forms).format(**given), [("set_timer", given, "started")], answer


def messages_of(task: Task) -> list[dict]:
    question, calls, answer = task
    made = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given, _ in calls]
    return [
        {"role": "user", "content": question},
        *([{"role": "assistant", "content": None, "tool_calls": made}] if calls else []),
        *({"role": "tool", "content": result} for _, _, result in calls),
        {"role": "assistant", "content": answer},
    ]


def generate_chats(seed: int, count: int) -> list[dict]:
    """Each chat has two tasks. No task's calls come twice, so the held-out ones are new to the model."""
    rng = random.Random(seed)
    tasks: dict[str, Task] = {}
    while len(tasks) < 2 * count:
        task = rng.choice([weather, booking, timer])(rng)
        tasks.setdefault(json.dumps([given for _, given, _ in task[1]]), task)
    shuffled = rng.sample(list(tasks.values()), len(tasks))
    chats = []
    for turns in map(list, zip(shuffled[::2], shuffled[1::2], strict=True)):
        if rng.random() < 0.25:
            greeting: Task = rng.choice(GREETINGS), [], "I can tell the weather, book a table or set a timer."
            turns.insert(rng.randrange(2), greeting)
        chats.append({"tools": TOOLS, "messages": [message for task in turns for message in messages_of(task)]})
    return chats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    (args.folder / "tools.json").write_text(json.dumps(TOOLS))
    chats = generate_chats(args.seed, HELD_OUT + TRAINING)
    for name, rows in (("eval", chats[:HELD_OUT]), ("train", chats[HELD_OUT:])):
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
