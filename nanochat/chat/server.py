"""The chat page and the API's routes. Whatever takes longer for a longer text runs outside the event loop."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nanochat.chat.batcher import Batcher
from nanochat.chat.engine import Engine, Piece
from nanochat.chat.middleware import PAGE_FILES, ApiError
from nanochat.chat.responses import Answer, Json
from nanochat.chat.schema import ChatRequest, CompletionRequest, GenerationRequest, check_ids, explain
from nanochat.config import Sampling
from nanochat.errors import UserError, first_line

_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def make_app(engine: Engine, defaults: Sampling, stopping: Callable[[], bool]) -> FastAPI:
    app = FastAPI(openapi_url=None)
    batcher, tokenizer = Batcher(engine.model), engine.tokenizer
    card = {"id": engine.name, "object": "model", "created": 0, "owned_by": "you"}
    card |= {"context": engine.model.config.context, "chat": engine.is_chat_model, "sampling": vars(defaults)}

    def write(answer: Answer, request: Request) -> AsyncGenerator[tuple[int, Piece | None], None]:
        async def check() -> None:
            if await request.is_disconnected():
                raise ClientDisconnect
            if stopping():
                raise ApiError(503, "The server was stopped before the reply was finished.", code="server_stopped")

        return batcher.write(answer.replies, check)

    async def events(answer: Answer, request: Request, with_usage: bool) -> AsyncIterator[str]:
        head = answer.head() | ({"usage": None} if with_usage else {})

        def event(*choices: Json, **more: object) -> str:
            return f"data: {json.dumps(head | {'choices': choices} | more)}\n\n"

        for opening in answer.openings():
            yield event(opening)
        try:
            async with aclosing(write(answer, request)) as written:
                async for index, piece in written:
                    yield event(answer.chunk(index, piece))
        except ClientDisconnect:
            return
        except ApiError as refusal:
            yield f"data: {refusal.body}\n\n"
            return
        except Exception as error:
            yield f"data: {_failure(error).body}\n\n"
            raise
        if with_usage:
            yield event(usage=answer.usage())
        yield "data: [DONE]\n\n"

    async def respond(asked: GenerationRequest, request: Request) -> Response:
        replies = await asyncio.to_thread(asked.replies, engine, defaults)
        answer = Answer(replies, asked.n or 1, isinstance(asked, ChatRequest), bool(asked.stream))
        if asked.stream:
            with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
            return _ClosingStream(events(answer, request, with_usage), media_type="text/event-stream")
        written = [each async for each in write(answer, request)]
        return await asyncio.to_thread(lambda: JSONResponse(answer.whole(written)))

    @app.post("/v1/chat/completions")
    async def chat(asked: ChatRequest, request: Request) -> Response:
        return await respond(asked, request)

    @app.post("/v1/completions")
    async def complete(asked: CompletionRequest, request: Request) -> Response:
        return await respond(asked, request)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name != engine.name:
            raise ApiError(404, f"The only model here is {engine.name}.", "model", "model_not_found")
        return card

    # lm-evaluation-harness asks these three routes, which are vLLM's, when it is given no tokenizer.
    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return {"bos_token": "<|bos|>", "eos_token": "<|assistant_end|>" if engine.is_chat_model else "<|bos|>"}

    @app.post("/tokenize")
    def tokenize(prompt: Annotated[str, Body()], add_special_tokens: Annotated[bool, Body()] = True) -> Response:
        ids = engine.encode(prompt)
        return JSONResponse({"tokens": [tokenizer.bos] * (add_special_tokens and ids[:1] != [tokenizer.bos]) + ids})

    @app.post("/detokenize")
    def detokenize(tokens: Annotated[list[int], Body(embed=True)]) -> Json:
        check_ids(engine, tokens, "tokens")
        return {"prompt": tokenizer.decode(tokens)}

    async def page(request: Request) -> Response:
        name, media_type = PAGE_FILES[request.url.path]
        return Response(Path(__file__).with_name(name).read_bytes(), headers=_PAGE_HEADERS, media_type=media_type)

    for path in PAGE_FILES:
        app.add_route(path, page)
    for kind in (RequestValidationError, HTTPException, UserError, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            refusal = error
        case RequestValidationError():
            refusal = explain(error.errors()[0])
        case HTTPException(status_code=404 | 405):
            routes = "POST /v1/chat/completions, POST /v1/completions or GET /v1/models"
            refusal = ApiError(error.status_code, f"There is no {request.method} {request.url.path}. Use {routes}.")
        case HTTPException():
            refusal = ApiError(error.status_code, f"{error.detail}. Send JSON in UTF-8.")
        case UserError():
            refusal = ApiError(400, str(error))
        case _:
            refusal = _failure(error)
    return refusal.response()


def _failure(error: Exception) -> ApiError:
    return ApiError(500, f"The server failed ({first_line(error)}). Its terminal shows where.")


class _ClosingStream(StreamingResponse):
    """Leaves the batch the moment that its client leaves, rather than whenever it is collected."""

    async def __call__(self, *arguments: Any) -> None:
        assert isinstance(self.body_iterator, AsyncGenerator)
        async with aclosing(self.body_iterator):
            await super().__call__(*arguments)
