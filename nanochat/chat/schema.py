"""OpenAI's requests. Each of its options is carried out, or refused by name."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from nanochat.chat.engine import ContextFull, Engine, Options, Reply, sampling_of
from nanochat.chat.middleware import ApiError
from nanochat.config import Sampling
from nanochat.errors import UserError
from nanochat.text.conversation import Message

MAX_CHOICES = 1024  # prompts times n
MAX_LOGPROBS = 2**21  # in one response, which is built in memory
MAX_STOPS = 16  # OpenAI takes four, but lm-evaluation-harness sends more

# These label a request for records or billing, and ask nothing of the answer.
_LABELS = {"model", "user", "safety_identifier", "metadata", "service_tier"}
_LABELS |= {"prompt_cache_key", "prompt_cache_retention"}
# Options that we lack, OpenAI's and other servers', with the values at which they ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "add_generation_prompt": [True],
    "audio": [],
    "chat_template_kwargs": [{}],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "ignore_eos": [False],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "moderation": [],
    "num_beams": [1],
    "parallel_tool_calls": [False, True],
    "prediction": [],
    "prompt_cache_options": [],
    "reasoning_effort": ["none"],
    "repeat_penalty": [1],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "stop_token_ids": [[]],
    "store": [False],
    "stream_options.continuous_usage_stats": [False],
    "stream_options.include_obfuscation": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "typical_p": [1],
    "verbosity": ["medium"],
    "web_search_options": [],
}

StopString = Annotated[str, Field(min_length=1, max_length=200)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=20)]

log = logging.getLogger(__name__)


def _unsupported(name: str) -> ApiError:
    return ApiError(400, f"This server does not support {name}. Leave it out.", name, "unsupported_parameter")


def _refuse_others(fields: Mapping[str, object] | None, prefix: str = "") -> None:
    given = {prefix + name: value for name, value in (fields or {}).items() if value is not None}
    for name, value in given.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            raise _unsupported(name)
    # Clients and proxies add fields of their own, and released versions answer them.
    if unknown := sorted(given.keys() - {*_NEUTRAL, *_LABELS}):
        log.warning("Ignored a request's fields that this server does not know: %.200r", unknown)


def check_ids(engine: Engine, ids: list[int], param: str) -> None:
    size = engine.tokenizer.vocab_size
    if wrong := [token for token in ids if not 0 <= token < size]:
        message = f"{param} has the token id {wrong[0]}, and this model's are 0 to {size - 1}. Use its own tokenizer."
        raise ApiError(400, message, param)


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="allow")
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    """What the two endpoints share."""

    model_config = ConfigDict(extra="allow")
    prompt_field: ClassVar[str]

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = Field(
        None,
        validation_alias=AliasChoices("max_completion_tokens", "max_new_tokens"),
        description="at least 1, or -1 for no limit",
    )
    best_of: int | None = None
    stop: Annotated[list[StopString], Field(max_length=MAX_STOPS)] | StopString | None = Field(
        None, description=f"a text of 1 to 200 characters, or a list of up to {MAX_STOPS} of them"
    )
    logit_bias: Annotated[dict[int, Bias] | None, BeforeValidator(lambda bias: None if bias == [] else bias)] = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None

    def replies(self, engine: Engine, defaults: Sampling) -> list[Reply]:
        """One for each choice: the first prompt's n, then the next one's."""
        _refuse_others(self.model_extra)
        if self.best_of not in (None, 1, self.n):  # it would choose among more than it returns
            raise _unsupported("best_of")
        _refuse_others(self.stream_options.model_extra if self.stream_options else None, "stream_options.")
        check_ids(engine, list(self.logit_bias or {}), "logit_bias")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options = Options(stops, self.logit_bias or {}, self.frequency_penalty or 0, self.presence_penalty or 0)
        try:
            firsts = self._replies(engine, self._sampling(defaults), options)
        except ValueError as error:
            code = "context_length_exceeded" if isinstance(error, ContextFull) else None
            raise ApiError(400, f"{self.prompt_field}: {error}.", self.prompt_field, code) from error
        replies = [_reseeded(reply, choice) for reply in firsts for choice in range(self.n or 1)]
        if sum(map(_most_logprobs, replies)) > MAX_LOGPROBS:
            message = f"The answer could hold over {MAX_LOGPROBS:,} logprobs. Ask for fewer, or split the request."
            raise ApiError(400, message, "logprobs")
        return replies

    @abstractmethod
    def _replies(self, engine: Engine, sampling: Sampling, options: Options) -> list[Reply]: ...

    def _sampling(self, defaults: Sampling) -> Sampling:
        given: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,  # only the likeliest token
            "seed": None if self.seed in (None, -1) else self.seed % 2**63,  # -1 is none, as for other servers
            "max_tokens": self.max_completion_tokens or (1 if self._prompt_only() else self.max_tokens),
        }
        try:
            return sampling_of(vars(defaults) | {name: value for name, value in given.items() if value is not None})
        except UserError as error:
            flag, _, problem = str(error).partition(" ")
            param = flag.removeprefix("--").replace("-", "_")
            raise ApiError(400, f"{param} {problem}", param) from error

    def _prompt_only(self) -> bool:
        return False


def _reseeded(reply: Reply, choice: int) -> Reply:
    seed = reply.sampling.seed
    return replace(reply, sampling=replace(reply.sampling, seed=None if seed is None else (seed + choice) % 2**63))


def _most_logprobs(reply: Reply) -> int:
    top = reply.options.logprobs
    return 0 if top is None else (top + 1) * (len(reply.given) * reply.options.echo + reply.sampling.max_tokens)


class CompletionRequest(GenerationRequest):
    prompt_field = "prompt"

    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]] | None = Field(
        description="a text, a list of token ids, or a list of several of either"
    )
    logprobs: bool | TopCount | None = Field(None, description="a whole number from 0 to 20")
    echo: bool | None = None

    def _prompt_only(self) -> bool:
        return self.max_tokens == 0 and self.max_completion_tokens is None

    def _replies(self, engine: Engine, sampling: Sampling, options: Options) -> list[Reply]:
        if self.prompt == []:
            raise ValueError("the list is empty; give at least one prompt")
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt or ""]
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ValueError(f"the prompts times n make over {MAX_CHOICES:,} choices; split the request")
        check_ids(engine, [token for each in prompts if isinstance(each, list) for token in each], "prompt")
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        options = replace(options, logprobs=logprobs, echo=bool(self.echo), prompt_only=self._prompt_only())
        return [engine.complete(prompt, sampling, options) for prompt in prompts]


class Part(BaseModel):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[Part] | str | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None

    def plain(self, place: str) -> Message:
        for name in ("tool_calls", "function_call", "audio"):
            if getattr(self, name):
                raise _unsupported(f"{place}.{name}")
        content = self.refusal if self.content is None else self.content
        if content is None:
            raise ApiError(400, f"{place}.content is missing. Give each message its text.", f"{place}.content")
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return {"role": self.role, "content": f"{self.name}: {text}" if self.name else text}


class ChatRequest(GenerationRequest):
    prompt_field = "messages"

    messages: list[ChatMessage]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def _replies(self, engine: Engine, sampling: Sampling, options: Options) -> list[Reply]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = [message.plain(f"messages[{index}]") for index, message in enumerate(self.messages)]
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return [engine.chat(messages, sampling, replace(options, logprobs=logprobs))]


def explain(problem: Mapping[str, Any]) -> ApiError:
    """One of pydantic's errors, with its place written as a client would write it."""
    place = problem["loc"][1:]
    if not place or problem["type"] == "json_invalid":
        return ApiError(400, "Send a JSON object as the body, with Content-Type: application/json.")
    field = "max_completion_tokens" if place[0] == "max_new_tokens" else place[0]
    if (spec := CompletionRequest.model_fields.get(field)) and spec.description and len(place) > 1:
        return ApiError(400, f"{place[0]} must be {spec.description}.", place[0])
    steps = [step for step in place if "[" not in str(step)]  # those with brackets name a union's member
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    return ApiError(400, f"{param}: {problem['msg']}.", param)
