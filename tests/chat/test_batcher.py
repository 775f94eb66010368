"""Replies that share the model's passes."""

import asyncio
import threading
from dataclasses import replace

import httpx
import pytest
import torch

from helpers import documents
from nanochat.chat import batcher
from nanochat.chat.batcher import Batcher
from nanochat.chat.engine import PROMPT_CHUNK, Engine, Options
from nanochat.chat.server import make_app
from nanochat.config import Sampling
from nanochat.model.generate import TextStream, complete
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.text.tokenizer import Tokenizer

GREEDY = Sampling(temperature=0, max_tokens=12)
ONLY_A = Options(logit_bias={ord("a"): 100})


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(documents(200, 0), 320)


@pytest.fixture
def engine(tokenizer):
    """With a window, n-grams, the key offset and no weight at zero, so that all that a cache holds matters."""
    torch.manual_seed(0)
    model = GPT(ModelConfig(2, 32, 4, 2, 1024, 320, "SL", ngram_rows=64, key_offset=True))
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3) if tensor.ndim else tensor.fill_(0.7)
    return Engine("lively", model.for_inference(), tokenizer, False)


@pytest.fixture
def passes(engine):
    """The rows and tokens of each."""
    shapes = []
    engine.model.register_forward_pre_hook(lambda _, arguments: shapes.append(tuple(arguments[0].shape)))
    return shapes


async def go_on():
    pass


async def text_of(written):
    return "".join([piece.text async for _, piece in written if piece])


def together(engine, *requests):
    async def run():
        shared = Batcher(engine.model)
        return await asyncio.gather(*(text_of(shared.write(each, go_on)) for each in requests), return_exceptions=True)

    return asyncio.run(run())


def test_replies_that_join_and_leave_at_different_times_are_what_each_would_be_alone(engine, passes):
    sizes = [1, 5, 40, PROMPT_CHUNK - 1, PROMPT_CHUNK, 600]
    prompts = [torch.randint(256, (size,)).tolist() for size in sizes]
    samplings = [Sampling(temperature=n % 2, seed=n, max_tokens=20 - 2 * n) for n in range(len(sizes))]
    replies = [engine.complete(*each) for each in zip(prompts, samplings, strict=True)]
    texts = together(engine, *([reply] for reply in replies))
    assert max(rows for rows, _ in passes) >= 5 and len(set(texts)) == len(sizes)
    for reply, text in zip(replies, texts, strict=True):
        (tokens,) = complete(engine.model, [reply.prompt], reply.sampling, engine.tokenizer)
        stream = TextStream(engine.tokenizer)
        assert text == "".join(map(stream.add, tokens)) + stream.finish()


def test_a_short_request_ends_before_a_long_prompt_is_read(engine, passes):
    together(engine, [engine.complete([1] * 1000, GREEDY)], [engine.complete([2], replace(GREEDY, max_tokens=2))])
    assert passes[:5] == [(1, PROMPT_CHUNK), (1, 2), (1, PROMPT_CHUNK), (1, 1), (1, PROMPT_CHUNK)]


def test_many_choices_take_turns_and_keep_no_other_request_out(engine, passes, monkeypatch):
    monkeypatch.setattr(batcher, "MOST_DRAFTS", 3)
    many, one = ([engine.complete([1], GREEDY, ONLY_A) for _ in range(count)] for count in (7, 1))
    assert together(engine, many, one) == ["a" * 12 * 7, "a" * 12]
    assert max(passes) == (4, 1) and (4, 1) in passes[:8]


def test_a_client_that_does_not_read_is_left_out_until_it_does(engine, monkeypatch):
    monkeypatch.setattr(batcher, "MOST_UNSENT", 3)
    slow, quick = (engine.complete([1], GREEDY, ONLY_A) for _ in range(2))

    async def run():
        shared = Batcher(engine.model)
        await anext(stalled := shared.write([slow], go_on))
        assert await text_of(shared.write([quick], go_on)) == "a" * 12 and slow.tokens == 4
        assert await text_of(stalled) == "a" * 11

    asyncio.run(run())


def test_a_reply_that_fails_spoils_no_other(engine):
    unspeakable = engine.complete([10**6], GREEDY)
    undrawable = engine.complete([1], Sampling(), Options(logit_bias={1: float("nan")}))
    first, second, text = together(engine, [unspeakable], [undrawable], [engine.complete([1], GREEDY, ONLY_A)])
    assert (type(first), type(second), text) == (KeyError, RuntimeError, "a" * 12)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "tea", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "tea"}], "max_tokens": 1}),
        ("/tokenize", {"prompt": "tea"}),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_the_tokenizer_never_runs_in_the_event_loop(engine, monkeypatch, path, body):
    threads = set()

    class Watched:
        def __getattr__(self, name, real=engine.tokenizer._encoding):
            threads.add(threading.current_thread())
            return getattr(real, name)

    async def ask():
        transport = httpx.ASGITransport(make_app(engine, GREEDY, lambda: False))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await client.post(path, json=body)

    monkeypatch.setattr(engine.tokenizer, "_encoding", Watched())
    assert asyncio.run(ask()).status_code == 200
    assert threads and threading.current_thread() not in threads
