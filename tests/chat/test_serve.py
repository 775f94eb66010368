"""`chat` and `serve`, against one real server."""

import asyncio
import contextlib
import http.client
import io
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import openai
import psutil
import pytest
import requests
import torch
from openai.types import Completion, CompletionCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from servers import KEY, serve_command, with_key

import nanochat
from helpers import free_port, server_process, wait_for
from nanochat.chat import middleware, schema
from nanochat.config import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
AUTH = {"Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "tea"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}
CHAT = {"path": "chat/completions", "prompt": None, "messages": HELLO}
A, B = b"ab"  # a byte's token is its value


@pytest.fixture(scope="module")
def server(roomy_store):
    port = free_port()
    with server_process(serve_command("tiny", roomy_store, port, "--queue", "8"), port, env=with_key()) as url:
        process = max(psutil.Process().children(), key=psutil.Process.create_time)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        client.models.list()
        yield SimpleNamespace(url=url, client=client, process=process, home=roomy_store)


@pytest.fixture(scope="module")
def engine(roomy_store):
    return nanochat.load("tiny", str(roomy_store))._engine


def post(server, path="completions", headers=AUTH, stream=False, **body):
    return requests.post(
        f"{server.url}/v1/{path}", json=body | {"stream": stream}, headers=headers, stream=stream, timeout=120
    )


def test_the_openai_client_gets_the_same_greedy_text_streamed_and_not(server):
    client, asked = server.client, {"model": "tiny", "temperature": 0, "max_tokens": 20}
    assert [model.id for model in client.models.list()] == ["tiny"]
    whole = client.chat.completions.create(messages=HELLO, **asked)
    *chunks, last = client.chat.completions.create(
        messages=HELLO, stream=True, stream_options={"include_usage": True}, **asked
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content != ""
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)
    text = client.completions.create(prompt="tea", **asked).choices[0].text
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(prompt="tea", stream=True, **asked))
        == text
    )
    stopped = client.completions.create(prompt="tea", stop=text[5:8], **asked).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[5:8])], "stop")


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        ({"headers": {}}, 401, "API key"),
        ({"headers": AUTH | {"Host": "example.test"}}, 403, "--allowed-host"),
        ({"headers": AUTH | {"Origin": "http://example.test"}}, 403, "another site"),
        ({"headers": AUTH | {"Origin": "null"}}, 403, "another site"),
        ({"prompt": "a" * 2**20}, 413, "limit"),
        ({"path": "../tokenize", "headers": {}}, 401, "API key"),
        ({"prompt": "z" * 9000}, 400, "context of 8192"),
        ({"temperature": -1}, 400, "at least 0"),
        ({"headers": AUTH | {"Content-Type": "application/x-www-form-urlencoded"}}, 400, "application/json"),
        ({"path": "responses"}, 404, "/v1/chat/completions"),
    ],
)
def test_refusals_say_why(server, request_, status, words):
    response = post(server, **{"prompt": "a"} | request_)
    assert response.status_code == status and words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [[1], [320]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"n": 0}, "n"),
        ({"n": 128, "logprobs": 20, "max_tokens": 8000}, "logprobs"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"320": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"stop": ""}, "stop"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"min_p": 0.1}, "min_p"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        (CHAT | {"max_tokens": 0}, "max_tokens"),
        (CHAT | {"echo": True}, "echo"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"messages": []}, "messages"),
        (CHAT | {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT | {"messages": [*HELLO, {"role": "tool", "content": "4"}]}, "messages[1].role"),
        (CHAT | {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "messages[1].tool_calls"),
        (CHAT | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_refusal_names_its_field(server, request_, param):
    response = post(server, **{"prompt": "a"} | request_)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and param in error["message"]


# For each field of the specification, a value that asks for something.
CARRIED_OUT = {
    "prompt": "other",
    "messages": [{"role": "user", "content": "other"}],
    "echo": True,
    "frequency_penalty": -2,
    "presence_penalty": -2,
    "logit_bias": {A: 100},
    "logprobs": True,
    "top_logprobs": 3,
    "max_tokens": 3,
    "max_completion_tokens": 3,
    "n": 2,
    "seed": -2,
    "stop": [*"etaoinshrdlu "],
    "temperature": 0,
    "top_p": 0,
}
REFUSED = {
    "audio": {"format": "wav", "voice": "ash"},
    "best_of": 2,
    "function_call": {"name": "f"},
    "functions": [{"name": "f"}],
    "modalities": ["text", "audio"],
    "moderation": {"model": "m"},
    "prediction": {"type": "content", "content": "a"},
    "prompt_cache_options": {"ttl": "30m"},
    "reasoning_effort": "high",
    "response_format": {"type": "json_object"},
    "store": True,
    "suffix": "end",
    "tool_choice": "required",
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "verbosity": "low",
    "web_search_options": {},
}
ASK_NOTHING = {
    "model": "gpt-3.5-turbo",
    "user": "u",
    "safety_identifier": "u",
    "prompt_cache_key": "k",
    "prompt_cache_retention": "24h",
    "service_tier": "flex",
    "metadata": {"a": "b"},
    "parallel_tool_calls": True,
    "stream": False,
    "stream_options": {"include_usage": True},
}


@pytest.mark.parametrize(
    ("specification", "base"), [(CompletionCreateParams, {"prompt": "a"}), (ChatCreateParams, CHAT)]
)
def test_each_field_of_the_specification_is_carried_out_or_refused_by_name(server, specification, base):
    for name in get_args(specification)[0].__annotations__:
        asked = base | {"seed": 1, "max_tokens": 8, "logprobs": name != "logprobs"}
        changed = post(server, **asked | {name: (CARRIED_OUT | REFUSED | ASK_NOTHING)[name]}).json()
        if name in REFUSED:
            assert changed["error"]["param"] == name
        else:
            assert (changed["choices"] == post(server, **asked).json()["choices"]) == (name in ASK_NOTHING), name


@pytest.mark.parametrize("base", [{"prompt": "a"}, CHAT])
def test_options_at_values_that_ask_for_nothing_are_accepted(server, base):
    idle = {
        "n": 1,
        "best_of": 1,
        "logprobs": False,
        "echo": False,
        "frequency_penalty": 0,
        "logit_bias": {},
        "stop": [],
    }
    idle |= {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "store": False, "audio": None}
    idle |= {"repetition_penalty": 1.0, "repeat_penalty": 1, "min_p": 0, "ignore_eos": False, "num_beams": 1}
    idle |= {"chat_template_kwargs": {}, "top_logprobs": 0, "stream_options": {"continuous_usage_stats": False}}
    plain, busy = (post(server, **base | GREEDY | more).json()["choices"] for more in ({}, idle))
    assert plain == busy
    assert len(post(server, **base | GREEDY | {"n": 2, "best_of": 2, "logit_bias": []}).json()["choices"]) == 2
    assert post(server, **base, max_new_tokens=2, logit_bias={A: 100}).json()["usage"]["completion_tokens"] == 2
    assert post(server, **base, repetition_penalty=1.1).json()["error"]["param"] == "repetition_penalty"


@pytest.mark.parametrize("base", [{"prompt": "a"}, CHAT])
def test_a_clients_own_fields_get_the_plain_answer_as_in_the_first_release(server, base):
    own = {"request_id": "7", "cache_prompt": True, "stream_options": {"trace": 1}}
    plain, busy = (post(server, **base | GREEDY | more).json() for more in ({}, own))
    assert busy.get("choices") == plain["choices"]


def test_ignored_fields_are_named_in_a_warning_without_their_values(engine, caplog):
    schema.CompletionRequest(prompt="a", user="u", min_p=0, api_key="secret").replies(engine, Sampling())
    (warning,) = caplog.messages
    assert "['api_key']" in warning and "secret" not in warning


def test_responses_have_the_specified_form(server):
    asked = GREEDY | {"n": 2, "logprobs": True}
    Completion.model_validate(post(server, prompt="a", **asked).json(), strict=True)
    ChatCompletion.model_validate(post(server, **CHAT | asked).json(), strict=True)
    events = post(server, **CHAT | asked, stream=True, stream_options={"include_usage": True}).text
    *chunks, done = (event.removeprefix("data: ") for event in events.strip().split("\n\n"))
    assert done == "[DONE]" and len({ChatCompletionChunk.model_validate_json(each).id for each in chunks}) == 1
    assert [bool(json.loads(each)["usage"]) for each in chunks] == [False] * (len(chunks) - 1) + [True]
    assert server.client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


def test_the_stream_helper_adds_up_to_the_plain_answer_with_the_role_once(server):
    asked = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2, "stop": "e"}
    with server.client.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices
    plain = server.client.chat.completions.create(**asked).choices
    assert [choice.message.role for choice in streamed] == ["assistant"] * 2
    assert [(c.message.content, c.logprobs) for c in streamed] == [(c.message.content, c.logprobs) for c in plain]
    assert plain[0].message.content != plain[1].message.content


def test_messages_as_clients_send_them(server):
    def answer(*messages):
        return server.client.chat.completions.create(messages=messages, logprobs=True, **GREEDY).choices[0]

    def user(content, **more):
        return {"role": "user", "content": content, **more}

    joined = answer(user("a\n\nb"))
    assert answer(user("a"), user("b")) == joined != answer(user("b"))
    assert answer({"role": "developer", "content": "a"}, user([{"type": "text", "text": "b"}])) == joined
    assert answer(user("b", name="Ann")) == answer(user("Ann: b"))
    said = {"role": "assistant", "content": joined.message.content}
    assert answer(user("a"), joined.message.model_dump(), user("b")) == answer(user("a"), said, user("b"))


def test_prompts_may_be_listed_and_may_be_token_ids(server, engine):
    def texts(prompt, **more):
        answer = server.client.completions.create(prompt=prompt, model="tiny", max_tokens=8, **{"seed": 1} | more)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [(choice.text, choice.logprobs and choice.logprobs.tokens) for choice in answer.choices]

    ids, bos = engine.tokenizer.encode("A kite is"), engine.tokenizer.bos
    kite, tea = texts("A kite is", logprobs=0), texts("tea", logprobs=0)
    assert kite == texts(["A kite is"], logprobs=0) == texts(ids, logprobs=0) != tea
    assert texts(["A kite is", "tea"], logprobs=0) == kite + tea
    assert texts([[bos, *ids], [bos]]) == texts("A kite is") + texts(None)
    assert texts(["tea", "a"], n=2) == [texts(each, seed=seed)[0] for each in ("tea", "a") for seed in (1, 2)]
    usage = server.client.completions.create(prompt=[[A], [A, B]], n=2, logit_bias={A: 100}, **GREEDY).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (5, 32)


def test_logprobs_are_the_models_own_for_the_prompt_and_the_reply(server, engine):
    prompt, tokenizer = "the tea é🌍 " * 30, engine.tokenizer  # more positions than the head takes at once
    asked = GREEDY | {"prompt": prompt, "logprobs": 2, "echo": True, "logit_bias": {A: 100}, "temperature": 0.5}
    (choice,) = server.client.completions.create(**asked).choices
    ids = torch.tensor([tokenizer.bos, *tokenizer.encode(prompt), *[A] * 8])
    expected = engine.model.logits(engine.model(ids[None, :-1]))[0].log_softmax(-1)
    found = choice.logprobs
    assert choice.text == prompt + "a" * 8 and len(ids) > 300
    assert found.token_logprobs == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-5)
    assert [max(top.values()) for top in found.top_logprobs] == pytest.approx(expected.amax(-1).tolist(), abs=1e-5)
    for token, logprob, top, at in zip(found.tokens, found.token_logprobs, found.top_logprobs, found.text_offset):  # noqa: B905
        assert top[token] == logprob and len(top) in (2, 3)
        assert choice.text[at] in "é🌍" if token.startswith("bytes:") else choice.text.startswith(token, at)

    chunks = [chunk.choices[0] for chunk in server.client.completions.create(stream=True, **asked)]
    assert [each for chunk in chunks for each in chunk.logprobs.token_logprobs] == found.token_logprobs
    (alone,) = server.client.completions.create(**asked | {"max_tokens": 0}).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (prompt, found.token_logprobs[:-8])
    (begun,) = server.client.completions.create(**asked | {"prompt": ids[:-8].tolist()}).choices
    assert begun.logprobs.token_logprobs == [None, *found.token_logprobs]


def test_an_ending_has_a_logprob_in_a_completion_but_not_in_a_chat(server, engine):
    asked = GREEDY | {"logit_bias": {engine.tokenizer.bos: 100}}
    (choice,) = server.client.completions.create(prompt=[A, B], echo=True, logprobs=1, **asked).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == ("ab", ["a", "b", "<|bos|>"], "stop")
    assert (
        server.client.chat.completions.create(messages=HELLO, logprobs=True, **asked).choices[0].logprobs.content == []
    )


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "aaaaaaaa"),
        ({"frequency_penalty": 1}, "aaababab"),
        ({"frequency_penalty": 1, "presence_penalty": 1}, "aabaabab"),
        ({"presence_penalty": 2}, "aaaaaaaa"),
        ({"frequency_penalty": 1, "stop": "bab"}, "aaa"),
        ({"frequency_penalty": 1, "stop": "abb"}, "aaababab"),
    ],
)
def test_bias_penalties_and_stops_decide_the_text_and_its_logprobs(server, options, text):
    asked = GREEDY | options | {"logit_bias": {A: 100, B: 97.5}}  # the barely trained model adds next to nothing
    (choice,) = server.client.chat.completions.create(messages=HELLO, logprobs=True, **asked).choices
    assert (
        choice.message.content
        == bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode()
        == text
    )


@pytest.mark.parametrize(("size", "status"), [(3, 200), (2**20, 413)])
def test_a_chunked_body_is_read_up_to_the_limit(server, size, status):
    parts = iter([b'{"max_tokens": 1, "prompt": "', b"a" * size, b'"}'])
    response = requests.post(f"{server.url}/v1/completions", parts, headers=AUTH | {"Content-Type": "application/json"})
    assert response.request.headers["Transfer-Encoding"] == "chunked"
    assert response.status_code == status and ("error" in response.json()) == (status == 413)


def test_ctrl_c_tells_each_client_and_prints_no_traceback(cli, roomy_store):
    port, asked = free_port(), GREEDY | {"prompt": "a", "max_tokens": 8000, "n": 100, "logit_bias": {A: 100}}
    process = cli.spawn(*serve_command("tiny", roomy_store, port))
    process.wait_for_output("Limits")
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    streams = [client.completions.create(stream=True, **asked) for _ in range(2)]
    next(streams[0])
    process.send_signal(signal.SIGINT)
    for stream in streams:
        with pytest.raises(openai.APIError, match="server was stopped"):
            list(stream)
    assert process.exits_with(0) and process.output.splitlines()[-1].startswith("Limits")


def test_a_client_that_stalls_loses_its_place(monkeypatch):
    monkeypatch.setattr(middleware, "STALLED_S", 0.01)
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/v1/completions",
        "headers": [(b"host", b"localhost"), (b"content-length", b"9")],
    }
    seen = []

    async def app(scope, receive, send):
        seen.append((await receive())["type"])
        await send({})

    async def never(*arguments):
        await asyncio.Event().wait()

    guarded = middleware.AccessControl(app, None, [], queue=1)
    for _ in range(2):
        asyncio.run(guarded(scope, never, never))
    assert seen == ["http.disconnect"] * 2


def test_another_address_needs_a_key(cli):
    assert cli("serve", "--model", "tiny", "--host", "0.0.0.0").refused("NANOCHAT_API_KEY")


def test_32_clients_some_leaving_each_get_their_own_answer_or_a_429_and_memory_stays_level(server):
    def ask(seed):
        response = post(server, prompt=f"tea {seed}", seed=seed, max_tokens=12)
        assert response.status_code == 200 or "queue is full" in response.json()["error"]["message"]
        return response.json()["choices"][0]["text"] if response.status_code == 200 else response.status_code

    def client(seed):
        if seed % 4:
            return ask(seed)
        with post(server, prompt="tea", max_tokens=8000, temperature=0, stream=True) as response:
            next(response.iter_lines())  # and leave
        return None

    expected, memory, answered = [ask(seed) for seed in range(32)], [], 0
    assert len(set(expected)) > 24
    for _ in range(6):
        with ThreadPoolExecutor(32) as pool:
            results = list(pool.map(client, range(32)))
        assert all(result in (None, 429, own) for result, own in zip(results, expected, strict=True)) and 429 in results
        answered += sum(isinstance(result, str) for result in results)
        wait_for(lambda: ask(1) == expected[1])
        memory.append(server.process.memory_info().rss)
    assert answered > 12 and memory[-1] < 1.05 * memory[1]


@pytest.mark.parametrize("stream", [True, False])
def test_generation_stops_when_its_client_leaves(server, stream):
    def cpu_s_to_leave_and_ask_again(tokens):
        before = sum(server.process.cpu_times()[:2])
        body = {"prompt": "tea", "max_tokens": tokens, "temperature": 0, "stream": stream}
        with contextlib.suppress(requests.Timeout):
            requests.post(f"{server.url}/v1/completions", json=body, headers=AUTH, stream=True, timeout=0.05).close()
        assert post(server, prompt="tea", max_tokens=1).ok
        return sum(server.process.cpu_times()[:2]) - before

    before = sum(server.process.cpu_times()[:2])
    assert post(server, prompt="tea", max_tokens=800, temperature=0).json()["usage"]["completion_tokens"] == 800
    work_of_800 = sum(server.process.cpu_times()[:2]) - before
    assert cpu_s_to_leave_and_ask_again(8000) < 2 * work_of_800


ENDLESS = GREEDY | {"prompt": "a", "max_tokens": 8000, "n": 100, "logit_bias": {A: 100}}


def test_a_short_request_is_answered_while_a_long_one_is_written(server):
    alone = post(server, prompt="tea", **GREEDY).json()["choices"]
    with post(server, **ENDLESS, stream=True) as long:
        next(lines := long.iter_lines())
        assert post(server, prompt="tea", **GREEDY).json()["choices"] == alone
        assert json.loads(next(filter(None, lines)).removeprefix(b"data: "))["choices"][0]["finish_reason"] is None


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_a_full_server_free_their_places_while_another_goes_on(server, stream):
    def join():
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        body = json.dumps(ENDLESS | {"stream": stream})
        connection.request("POST", "/v1/completions", body, AUTH | {"Content-Type": "application/json"})
        return contextlib.closing(connection)

    def status():
        return post(server, prompt="tea", max_tokens=1).status_code

    wait_for(lambda: status() == 200)
    with post(server, **ENDLESS, stream=True):
        with contextlib.ExitStack() as others:
            wait_for(lambda: others.enter_context(join()) and status() == 429, "the server to fill")
        wait_for(lambda: status() == 200, "a free place", 20)


def test_a_templated_prompt_is_its_special_tokens_but_a_message_stays_text(server, engine):
    template = "<|bos|><|user_start|>{}<|user_end|><|assistant_start|>".format
    chatty, question = replace(engine, is_chat_model=True), "What is 3 plus 4?"
    tokens = chatty.chat([{"role": "user", "content": question}], Sampling()).prompt
    as_text, as_ids = (post(server, prompt=each, **GREEDY).json() for each in (template(question), tokens))
    assert (as_text["choices"], as_text["usage"]) == (as_ids["choices"], as_ids["usage"])
    assert post(server, "../tokenize", prompt=template(question)).json()["tokens"] == tokens
    for each, ours in ((engine, 1), (chatty, 4)):
        read = each.chat([{"role": "user", "content": template(question)}], Sampling()).prompt
        assert sum(token >= engine.tokenizer.bos for token in read) == ours


def test_a_limit_of_minus_one_is_none(server, engine):
    def answer(**asked):
        return post(server, **{"prompt": "a", "seed": 1, "max_tokens": 8} | asked).json()

    assert answer(top_k=-1)["choices"] == answer(top_k=0)["choices"] != answer()["choices"]
    assert answer(seed=-1)["choices"] != answer(seed=-1)["choices"]
    for name in ("max_tokens", "max_completion_tokens"):
        (reply,) = schema.CompletionRequest(prompt="a", **{name: -1}).replies(engine, Sampling())
        assert len(reply.prompt) + reply.sampling.max_tokens == 8192


def test_the_terminal_holds_a_conversation(server, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("forgotten\n/new\none\n\ntwo\n"))
    result = cli("chat", "--json", "--model", "tiny", "--store", server.home, "--max-tokens", 5)
    assert [message["content"] for message in result.json["messages"][::2]] == ["one", "two"]


def test_the_terminal_marks_a_cut_reply_and_says_when_the_conversation_is_full(cli, monkeypatch):
    cli.train(num_iterations=1)
    monkeypatch.setattr("nanochat.chat.engine.choose", lambda *arguments: torch.tensor([A]))
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'z' * 40}\na\n{'z' * 40}\nb\n"))
    said = cli("chat", "--model", "tiny", "--max-tokens", 2).err
    assert said.index("too long") < said.index("cut off at --max-tokens 2") < said.index("This conversation is full")
    assert said.count("too long") == 2

    monkeypatch.setattr("nanochat.chat.engine.choose", lambda *arguments: signal.raise_signal(signal.SIGINT))
    result = cli("chat", "--json", "--model", "tiny", "--prompt", "a")
    assert result.json["finish_reason"] == "interrupted" and "You stopped this reply" in result.err


def test_a_base_model_reads_a_reply_that_is_in_parts(engine):
    def prompt(reply):
        turns = [("user", "a"), ("assistant", reply), ("user", "d")]
        return engine.chat([{"role": role, "content": content} for role, content in turns], Sampling()).prompt

    assert prompt([{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]) == prompt("bc")
