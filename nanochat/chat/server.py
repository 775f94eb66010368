"""The chat page, and OpenAI's chat and completion endpoints. Replies are made one at a time, in order of arrival."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field

from nanochat.chat.engine import Engine, Reply
from nanochat.chat.guard import Guard, error_response
from nanochat.config import Sampling
from nanochat.errors import UserError

_PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}

StopString = Annotated[str, Field(min_length=1, max_length=200)]


class Options(BaseModel):
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=4)] | None = None
    # Refused rather than ignored, since the answer would not be what was asked for.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    echo: Literal[False] | None = None
    frequency_penalty: Literal[0] | None = None
    presence_penalty: Literal[0] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None

    def sampling(self, defaults: Sampling) -> Sampling:
        given = self.model_dump(include=set(vars(defaults)), exclude_none=True)
        return Sampling(
            **vars(defaults)
            | given
            | ({} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens})
        )

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: str
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatRequest(Options):
    messages: list[ChatMessage]


class CompletionRequest(Options):
    prompt: str


def make_app(engine: Engine, defaults: Sampling, key: str | None, hosts: Collection[str], queue: int) -> Guard:
    app = FastAPI(openapi_url=None)
    worker, turn = ThreadPoolExecutor(1), asyncio.Lock()

    async def pieces(reply: Reply, request: Request) -> AsyncGenerator[str, None]:
        async with turn:
            iterator, loop = iter(reply), asyncio.get_running_loop()
            while (
                not await request.is_disconnected()
                and (piece := await loop.run_in_executor(worker, next, iterator, None)) is not None
            ):
                if piece:
                    yield piece

    async def respond(reply: Reply, options: Options, request: Request, chat: bool) -> Response:
        head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": engine.name}
        head["object"] = (
            ("chat.completion.chunk" if options.stream else "chat.completion") if chat else "text_completion"
        )

        def body(text: str, finish_reason: str | None) -> dict[str, Any]:
            content = (
                {"delta" if options.stream else "message": {"role": "assistant", "content": text}}
                if chat
                else {"text": text}
            )
            return head | {"choices": [{"index": 0, **content, "finish_reason": finish_reason}]}

        def usage() -> dict[str, Any]:
            counts = {"prompt_tokens": len(reply.prompt), "completion_tokens": reply.tokens}
            return {"usage": counts | {"total_tokens": sum(counts.values())}}

        async def events() -> AsyncIterator[str]:
            async with aclosing(pieces(reply, request)) as texts:
                async for text in texts:
                    yield f"data: {json.dumps(body(text, None))}\n\n"
            yield f"data: {json.dumps(body('', reply.finish_reason))}\n\n"
            if (options.stream_options or {}).get("include_usage"):
                yield f"data: {json.dumps(head | {'choices': []} | usage())}\n\n"
            yield "data: [DONE]\n\n"

        if options.stream:
            return _ClosingStream(events(), media_type="text/event-stream")
        text = "".join([text async for text in pieces(reply, request)])
        return JSONResponse(body(text, reply.finish_reason) | usage())

    @app.post("/v1/chat/completions")
    async def chat(asked: ChatRequest, request: Request) -> Response:
        reply = engine.chat([message.plain() for message in asked.messages], asked.sampling(defaults), asked.stops())
        return await respond(reply, asked, request, chat=True)

    @app.post("/v1/completions")
    async def complete(asked: CompletionRequest, request: Request) -> Response:
        return await respond(
            engine.complete(asked.prompt, asked.sampling(defaults), asked.stops()), asked, request, chat=False
        )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        described = {"context": engine.model.config.context, "chat": engine.is_chat_model, "sampling": vars(defaults)}
        return {
            "object": "list",
            "data": [{"id": engine.name, "object": "model", "created": 0, "owned_by": "you", **described}],
        }

    async def page(request: Request) -> Response:
        name, media_type = _PAGE_FILES[request.url.path]
        return Response(Path(__file__).with_name(name).read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            first = error.errors()[0]
            return error_response(400, f"{'.'.join(map(str, first['loc'][1:2])) or 'the JSON body'}: {first['msg']}")
        return error_response(400, str(error).removeprefix("--"))

    for path in _PAGE_FILES:
        app.add_route(path, page)
    for kind in (RequestValidationError, ValueError, UserError):
        app.add_exception_handler(kind, refuse)
    return Guard(app, key, hosts, queue)


class _ClosingStream(StreamingResponse):
    """Gives up the model's turn the moment that its client leaves, rather than whenever it is collected."""

    async def __call__(self, *arguments: Any) -> None:
        assert isinstance(self.body_iterator, AsyncGenerator)
        async with aclosing(self.body_iterator):
            await super().__call__(*arguments)
