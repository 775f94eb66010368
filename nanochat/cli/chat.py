"""Talk to a model in the terminal."""

import argparse
import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from nanochat.cli.flags import add_model_arguments
from nanochat.config import Execution, Sampling, read_fields
from nanochat.errors import UserError
from nanochat.text.conversation import Message
from nanochat.tracking.terminal import Terminal, plain

if TYPE_CHECKING:
    from nanochat.chat.engine import Engine, Reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and exit; a base model continues it")


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    sampling, execution = read_fields(Sampling, vars(arguments)), read_fields(Execution, vars(arguments))
    from nanochat.chat.engine import ContextFull
    from nanochat.loading import load_engine

    engine = load_engine(arguments.model, execution)
    if arguments.prompt is not None:
        try:
            if engine.is_chat_model:
                reply = engine.chat([{"role": "user", "content": arguments.prompt}], sampling)
            else:
                reply = engine.complete(arguments.prompt, sampling)
        except ValueError as error:
            raise UserError(f"--prompt: {error}.") from error
        return {"model": engine.name, "text": _show(reply, terminal), "finish_reason": reply.finish_reason}

    kind = "" if engine.is_chat_model else ", a base model"
    terminal.say(f"{engine.name}{kind}. /new starts again, Ctrl-C stops a reply, Ctrl-D leaves.", "dim")
    messages: list[Message] = []
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if (line := input("> ").strip()) in ("", "/new"):
                messages = [] if line else messages
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": _show(engine.chat(asked, sampling), terminal)}]
            except ContextFull:
                terminal.complain(_why_it_overflows(engine, asked[-1], sampling))
    return {"model": engine.name, "messages": messages}


def _why_it_overflows(engine: "Engine", message: Message, sampling: Sampling) -> str:
    """A new conversation helps only if the message fits by itself."""
    try:
        engine.chat([message], sampling)
    except ValueError:
        return f"This message is too long for the model, which reads {engine.model.config.context:,} tokens."
    return "This conversation is full. Type /new to start another."


def _show(reply: "Reply", terminal: Terminal) -> str:
    text = ""
    with contextlib.suppress(KeyboardInterrupt):
        for piece in reply:
            text += piece
            print(plain(piece).plain, end="", flush=True)
    print()
    if reply.finish_reason == "interrupted":
        terminal.complain("You stopped this reply.", "dim")
    elif reply.finish_reason == "length":
        full = len(reply.prompt) + reply.tokens >= reply.engine.model.config.context
        limit = "the end of the model's context" if full else f"--max-tokens {reply.tokens}"
        terminal.complain(f"This reply was cut off at {limit}.", "dim")
    return text
