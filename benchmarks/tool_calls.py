"""How many held-out calls a served model gets right under `auto` and `required`, and in how many passes."""

import argparse
import json
import urllib.request
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families


def counts(url: str) -> tuple[float, float]:
    """The tokens that the server has written so far, and its passes."""
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["blockzoo_generated_tokens_total"], values["blockzoo_passes_total"]


def spelled(calls: list[tuple[str, dict]]) -> list[str]:
    return sorted(json.dumps(call, sort_keys=True) for call in calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSON Lines, as examples/tool_chats.py writes them")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of a running `blockzoo serve`")
    args = parser.parse_args()
    client = openai.OpenAI(base_url=f"{args.url}/v1", api_key="none")
    model = client.models.list().data[0].id
    rows = map(json.loads, args.chats.read_text().splitlines())
    turns = [(row, at) for row in rows for at, message in enumerate(row["messages"]) if message.get("tool_calls")]

    for choice in ("auto", "required"):
        before = counts(args.url)
        right = 0
        for row, at in turns:
            asked = {"messages": row["messages"][:at], "tools": row["tools"], "tool_choice": choice}
            reply = client.chat.completions.create(model=model, temperature=0, max_tokens=200, **asked)
            made = [
                (x.function.name, json.loads(x.function.arguments)) for x in reply.choices[0].message.tool_calls or ()
            ]
            wanted = [(x["function"]["name"], x["function"]["arguments"]) for x in row["messages"][at]["tool_calls"]]
            right += spelled(made) == spelled(wanted)
        tokens, passes = (now - then for now, then in zip(counts(args.url), before, strict=True))
        print(f"{choice}: {right} of {len(turns)} right, at {tokens / passes:.2f} tokens a pass")


if __name__ == "__main__":
    main()
