"""`blockzoo serve`, on loopback, with OpenAI's own client."""

import http.client
import json
import logging
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest import mock

import jsonschema
import openai
import pydantic
import pytest
import tiny
from engines import SCHEMA, SPECIAL
from openai.types.responses import Response
from prometheus_client.parser import text_string_to_metric_families
from templates import real

import blockzoo
from blockzoo.generation.engine.job import Job
from blockzoo.options.keywords import Keywords
from blockzoo.options.serving import SERVING_GROUPS
from blockzoo.serving.server import Server, warn_if_open

KEY, CHAT = "sesame", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
ASK = {"model": "tiny", "messages": HELLO, "max_tokens": 12, "temperature": 0}
TOOL = {"type": "function", "function": {"name": "order", "parameters": SCHEMA}}
SCRIPT = (
    '<think>\nTwo, then.\n</think>\n\nSure.\n<tool_call>\n{"name": "order", "arguments": {"cups": 2}}\n</tool_call>'
)


class Order(pydantic.BaseModel):
    cups: int


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """With Qwen's template, which takes tools and so needs a longer context."""
    folder = tiny.edited(llama, tmp_path_factory.mktemp("served") / "model", max_position_embeddings=1500)
    (folder / "chat_template.jinja").write_text(real("qwen2_5"))
    return str(folder)


@pytest.fixture(scope="module")
def server(model):
    options = {"port": 0, "api_key": KEY, "served_model_name": "tiny", "batch_size": 2, "max_queue": 4}
    with Server(model, Keywords(options, *SERVING_GROUPS)) as server:
        (thread := threading.Thread(target=server.run)).start()
        yield server
        server.http.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def connect(server):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60))


def send(connection, path, body=None, **headers):
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, {"Authorization": f"Bearer {KEY}"} | headers)


def fetch(server, path, body=None, **headers):
    with connect(server) as connection:
        send(connection, path, body, **headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    families = text_string_to_metric_families(fetch(server, "/metrics")[1])
    return next(sample.value for family in families for sample in family.samples if sample.name == f"blockzoo_{name}")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def endless_answers(monkeypatch):
    """Answers write nothing until the block ends."""
    with monkeypatch.context() as patch:
        advance = Job.advance
        patch.setattr(Job, "advance", lambda job, state: time.sleep(0.01) if job.token_ids else advance(job, state))
        yield


def test_chats_and_completions_are_those_of_generate(client, model):
    reply = client.chat.completions.create(**ASK | {"temperature": 0.8, "top_p": 0.9, "seed": 5, "n": 3})
    expected = blockzoo.generate(model, [HELLO] * 3, max_new_tokens=12, temperature=0.8, top_p=0.9, seed=5)
    assert [choice.message.content for choice in reply.choices] == [answer.text for answer in expected]
    assert len({answer.text for answer in expected}) == 3
    assert [choice.finish_reason for choice in reply.choices] == ["stop" if x.stopped else "length" for x in expected]
    counts = len(expected[0].prompt_token_ids), sum(len(answer.token_ids) for answer in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    assert client.chat.completions.create(**ASK).usage.prompt_tokens_details.cached_tokens > counts[0] - 33

    prompts = [HELLO, [{"role": "user", "content": "Tea?"}], HELLO]
    expected = blockzoo.generate(model, prompts, max_new_tokens=16)
    reply = client.completions.create(model="tiny", prompt=[x.prompt_token_ids for x in expected], temperature=0)
    assert [choice.text for choice in reply.choices] == [answer.text for answer in expected]
    assert [item.id for item in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_a_stream_adds_up_to_the_whole_reply(client):
    schema = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}
    ask = ASK | {"max_tokens": 70, "temperature": 1, "seed": 1, "n": 2, "response_format": schema, "stop": '"name"'}
    ask |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content and len(parts) > 3
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
        entries = [entry for part in parts[1:] for entry in part.logprobs.content]
        assert [x.logprob for x in entries] == pytest.approx([x.logprob for x in choice.logprobs.content], abs=1e-4)
        assert "".join(entry.token for entry in entries) == choice.message.content + '"name"'
        assert parts[0].delta.role == "assistant" and {len(entry.top_logprobs) for entry in entries} == {2}
    assert [chunk.choices[0].index for chunk in chunks[:2]] == [0, 1]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_completions_stream_with_logprobs_under_a_schema(client, server):
    extra = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    chunks = list(
        client.completions.create(
            model="tiny", prompt="a", max_tokens=70, logprobs=1, stream=True, extra_body=extra, seed=0
        )
    )
    jsonschema.validate(json.loads(text := "".join(chunk.choices[0].text for chunk in chunks)), SCHEMA)
    first = chunks[1].choices[0].logprobs
    assert all(text[at:].startswith(token) for at, token in zip(first.text_offset, first.tokens, strict=True))
    assert (
        metric(server, "tokens_per_pass")
        == metric(server, "generated_tokens_total") / metric(server, "passes_total")
        > 1
    )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "order"}}])
def test_a_required_call_fits_its_parameters_and_can_be_answered(client, choice):
    nested = {"properties": {"it": {"$ref": "#/$defs/Order"}}, "required": ["it"], "additionalProperties": False}
    parameters = nested | {"$defs": {"Order": SCHEMA}}
    ask = ASK | {
        "max_tokens": 150,
        "tools": [{"type": "function", "function": {"name": "order", "parameters": parameters}}],
    }
    (reply,) = client.chat.completions.create(**ask, tool_choice=choice, parallel_tool_calls=False).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content, call.function.name) == ("tool_calls", None, "order")
    jsonschema.validate(json.loads(call.function.arguments), parameters)
    history = [*HELLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    assert client.chat.completions.create(**ask | {"messages": history, "max_tokens": 2}).choices[0].message.role


@contextmanager
def scripted(text):
    """A grammar stands in for a model that has learned this answer to a chat with tools."""
    with mock.patch("blockzoo.serving.requests.answer_grammar", lambda *_: f"start: {json.dumps(text)}"):
        yield


def test_reasoning_and_calls_are_parsed_whole_and_streamed(client):
    ask = ASK | {"max_tokens": 150, "tools": [openai.pydantic_function_tool(Order, name="order")]}
    with scripted(SCRIPT), client.chat.completions.stream(**ask) as stream:
        replies = [stream.get_final_completion(), client.chat.completions.create(**ask)]
    for (choice,) in (reply.choices for reply in replies):
        assert (choice.message.reasoning_content, choice.message.content) == ("Two, then.", "Sure.")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert (choice.finish_reason, calls) == ("tool_calls", [("order", '{"cups": 2}')])


def test_responses_stream_their_items_and_take_them_back(client):
    tool = {"type": "function", "name": "order", "parameters": Order.model_json_schema(), "strict": True}
    ask = {"model": "tiny", "instructions": "Be brief.", "tools": [tool], "temperature": 0, "max_output_tokens": 150}
    with scripted(SCRIPT), client.responses.stream(input="Hi", **ask) as stream:
        events = list(stream)
        replies = [stream.get_final_response(), client.responses.create(input="Hi", **ask)]
    for reply in replies:
        thought, _, call = reply.output
        assert (thought.content[0].text, reply.output_text, reply.status) == ("Two, then.", "Sure.", "completed")
        assert (call.name, call.arguments) == ("order", '{"cups": 2}')
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Sure."
    assert [event.sequence_number for event in events] == list(range(len(events)))
    Response.model_validate(reply.model_dump(), strict=True)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done."}
    kind = {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}
    later = client.responses.create(input=[kind, *HELLO, *reply.output, result], **ask | {"max_output_tokens": 5})
    made = {"id": call.call_id, "type": "function", "function": {"name": "order", "arguments": call.arguments}}
    history = [{"role": "assistant", "content": "Sure.", "tool_calls": [made]}, {"role": "tool", "content": "Done."}]
    same = client.chat.completions.create(
        **ASK
        | {"messages": [{"role": "system", "content": "Be brief.\n\nBe kind."}, *HELLO, *history], "max_tokens": 5},
        tools=[{"type": "function", "function": {key: tool[key] for key in ("name", "parameters", "strict")}}],
    )
    assert (later.usage.input_tokens, later.output_text) == (same.usage.prompt_tokens, same.choices[0].message.content)
    assert later.incomplete_details.reason == "max_output_tokens"
    with pytest.raises(openai.BadRequestError, match="whole conversation"):
        client.responses.create(input="Hi", previous_response_id=reply.id, **ask)


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(client):
    tags = {"type": "array", "items": {"type": "string", "format": "path"}, "uniqueItems": True}
    function = {
        "name": "tag",
        "parameters": {"properties": {"hot": {"type": "boolean"}, "tags": tags}, "required": ["hot"]},
    }
    ask = ASK | {"max_tokens": 60, "tool_choice": "required"}
    reply = client.chat.completions.create(**ask, tools=[{"type": "function", "function": function}])
    assert (
        reply.choices[0].message.tool_calls
        or '{"name": "tag", "arguments": {"hot": ' in reply.choices[0].message.content
    )
    with pytest.raises(openai.BadRequestError, match="The tool tag is strict"):
        client.chat.completions.create(**ask, tools=[{"type": "function", "function": function | {"strict": True}}])


def test_what_clients_send_by_default_is_taken(client, model):
    broken = {"id": "a", "type": "function", "function": {"name": "order", "arguments": '{"cups": '}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [broken]}, {"role": "tool", "content": "Bad JSON."}]
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 1}}}
    ask = ASK | {"messages": history, "tools": [TOOL], "reasoning_effort": "low"}
    listed, bare = (client.chat.completions.create(**ask | more) for more in ({"tool_choice": "none"}, {"tools": None}))
    assert listed.usage.prompt_tokens > bare.usage.prompt_tokens + 100
    assert (
        client.chat.completions.create(**ask, tool_choice="none", response_format=schema).choices[0].message.content
        == "1"
    )

    penalties = {"presence_penalty": 0.5, "frequency_penalty": 1.5}
    penalised, plain = (blockzoo.generate(model, "Hi", max_new_tokens=12, **x).text for x in (penalties, {}))
    assert client.chat.completions.create(**ASK, **penalties).choices[0].message.content == penalised != plain

    # The schema would end the answer after one token.
    extra = {"ignore_eos": True, "response_format": schema}
    reply = client.completions.create(model="tiny", prompt=[9] * 1490, max_tokens=4096, extra_body=extra)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("1", "length", 10)


def test_an_echo_has_the_log_probabilities_of_transformers(client, model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ids = [*range(4, 154)]
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    ask = {"model": "tiny", "echo": True, "logprobs": 1, "temperature": 0}
    # The second prompt is in the prefix cache by then.
    for prompts, count in (([ids, ids[:70]], 1), ([ids], 0)):
        for prompt, choice in zip(
            prompts, client.completions.create(**ask, prompt=prompts, max_tokens=count).choices, strict=True
        ):
            first, *scores = choice.logprobs.token_logprobs
            expected = [*reference[range(len(prompt) - 1), prompt[1:]], reference[len(prompt) - 1].max()]
            assert first is None and scores == pytest.approx(
                [x.item() for x in expected[: len(prompt) - 1 + count]], abs=1e-4
            )
            best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(prompt)]]
            assert best == pytest.approx(reference[: len(prompt) - 1].max(-1).values.tolist(), abs=1e-4)
    assert client.completions.create(model="tiny", prompt="Tea", echo=True, max_tokens=2).choices[0].text[:3] == "Tea"


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (ASK | {"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        (ASK | {"logit_bias": {"5": 1}}, 400, "logit_bias"),
        (ASK | {"draft": "/some/folder"}, 400, "draft"),
        (ASK | {"model": "/some/folder"}, 404, "only the model tiny"),
        (ASK | {"temperature": "hot"}, 400, "temperature"),
        (ASK | {"temperature": float("nan")}, 400, "temperature"),
        (ASK | {"n": 7}, 400, "holds 6"),
        (ASK | {"stop": [""]}, 400, "stop"),
        (ASK | {"top_logprobs": 2}, 400, "top_logprobs"),
        (ASK | {"messages": [{"role": "user", "content": "a" * 1500}]}, 400, "context_length_exceeded"),
        (ASK | {"messages": []}, 400, "messages"),
        (ASK | {"messages": [{"role": "user"}, 5]}, 400, "messages"),
        (ASK | {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        (
            ASK | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            400,
            "image",
        ),
        (ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": "schema.json"}}}, 400, "schema"),
        (ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema"),
        (ASK | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, 400, "tool_choice"),
        (ASK | {"response_format": {"type": "json_schema", "json_schema": {"schema": SPECIAL}}}, 400, "schema"),
        (
            ASK
            | {
                "tools": [{"type": "function", "function": {"name": "x", "parameters": {"type": "string"}}}],
                "tool_choice": "required",
            },
            400,
            "no object",
        ),
        (ASK | {"tools": [TOOL, TOOL]}, 400, "same name"),
        (b"{", 400, "JSON"),
        pytest.param(b"[" * 10**5, 400, "body", id="deep"),
    ],
)
def test_a_bad_request_gets_openais_error(server, body, status, named):
    found, content = fetch(server, CHAT, body)
    assert found == status and named in content
    assert json.loads(content)["error"].keys() == {"message", "type", "param", "code"}


def test_keys_sizes_paths_and_fields_without_effect(server):
    assert [fetch(server, path, Authorization="Bearer é")[0] for path in ("/v1/models", "/health", "/docs")] == [
        401,
        200,
        404,
    ]
    assert fetch(server, CHAT, ASK, Authorization="")[0] == 401
    assert fetch(server, CHAT, b"", **{"Content-Length": str(2**20 + 1)})[0] == 413
    assert fetch(server, CHAT, iter([b" " * 2**19] * 2 + [b"{}"]))[0] == 413
    assert fetch(server, "/v1/completions", {"prompt": [tiny.VOCAB]})[0] == 400
    assert fetch(server, CHAT, ASK | {"presence_penalty": 0.0, "user": "me", "top_p": 0, "tools": None})[0] == 200


def test_a_full_queue_is_refused_and_clients_that_leave_free_their_rows(server, client, monkeypatch):
    expected = client.chat.completions.create(**ASK).choices[0].message.content
    with ThreadPoolExecutor() as pool:
        with endless_answers(monkeypatch):
            with connect(server) as first, connect(server) as second:
                send(first, CHAT, ASK | {"n": 2})
                send(second, CHAT, ASK | {"n": 3, "stream": True})
                patient = pool.submit(client.chat.completions.create, **ASK)
                wait_until(lambda: metric(server, "waiting_answers") == 4)
                with pytest.raises(openai.RateLimitError):
                    client.chat.completions.create(**ASK)
            wait_until(lambda: metric(server, "cancelled_answers_total") == 5)
        assert patient.result().choices[0].message.content == expected
    assert len(client.chat.completions.create(**ASK, n=6).choices) == 6


def test_a_step_that_fails_costs_only_the_answers_in_it(client, monkeypatch):
    def failing(runner, *_):
        runner._buffers = None  # as a call that had taken them over leaves it
        raise MemoryError

    expected = client.chat.completions.create(**ASK).choices[0].message.content
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr("blockzoo.generation.engine.runner.Runner.decode", failing)
        client.chat.completions.create(**ASK)
    assert client.chat.completions.create(**ASK).choices[0].message.content == expected


@contextmanager
def stalled_client(url):
    """It asks for megabytes of chunks, and reads only the first byte."""
    long = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[ab]{1300}$"}}}
    body = {"messages": HELLO, "stream": True, "n": 6, "logprobs": True, "top_logprobs": 20, "response_format": long}
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        send(connection, CHAT, body)
        assert connection.sock.recv(1) == b"H"
        yield


def test_a_client_that_stops_reading_loses_its_place(server, monkeypatch):
    monkeypatch.setattr("blockzoo.serving.server.SEND_SECONDS", 0.2)
    with stalled_client(server.url):
        assert fetch(server, CHAT, ASK)[0] == 429
        wait_until(lambda: fetch(server, CHAT, ASK | {"n": 6})[0] == 200)


def test_sigterm_lets_a_running_answer_finish_and_waits_for_no_stalled_client(model):
    flags = tiny.as_flags({"model": model, "port": 0, "batch_size": 2, "shutdown_timeout": 8, "json": True})
    command = [sys.executable, "-m", "blockzoo", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            long = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^[ab]{200}$"}}}
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="any")
            chunks = client.chat.completions.create(model=model, messages=HELLO, stream=True, response_format=long)
            first = next(chunks)
            with stalled_client(url):
                process.send_signal(signal.SIGTERM)
                assert len("".join(chunk.choices[0].delta.content for chunk in [first, *chunks])) == 202
                assert process.wait(60) == -signal.SIGTERM and url.startswith("http://127.0.0.1:")
            log = process.stderr.read()
            assert "Warning" not in log and "Traceback" not in log
        finally:
            process.kill()


def test_mistakes_show_before_the_weights_load(server, llama, cli, tmp_path):
    empty = tiny.edited(llama, tmp_path / "no-weights", tensors={})
    assert "Choose another --port" in cli("serve", model=empty, port=server.url.rpartition(":")[2]).err
    assert "Use 256 or less" in cli("serve", model=empty, port=0, max_length=257).err


@pytest.mark.parametrize(
    ("address", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]
)
def test_an_open_server_without_a_key_is_warned_of(address, key, warns, caplog):
    with caplog.at_level(logging.WARNING, "blockzoo"):
        warn_if_open(address, key)
    assert ("--api-key" in caplog.text) == warns
