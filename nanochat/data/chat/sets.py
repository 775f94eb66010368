"""The public sets of conversations and questions."""

import re
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanochat.config import user_path
from nanochat.data.chat.columns import ChatColumns
from nanochat.data.chat.forms import exchange
from nanochat.data.files import File, local_file
from nanochat.data.readers import Reading, read_records
from nanochat.data.readers.text_file import Notes
from nanochat.errors import UserError, first_line
from nanochat.text.conversation import Message, checked

SMOLTALK, MMLU = ("HuggingFaceTB/smol-smoltalk", "default"), ("cais/mmlu", "all")
GSM8K = ("openai/gsm8k", "main")
MIXTURE = ((SMOLTALK, "train", 1), (MMLU, "auxiliary_train", 3), (GSM8K, "train", 4))  # set, split, times
MIXTURE_VALIDATION = ((SMOLTALK, "test"), (MMLU, "validation"))

Record = dict[str, Any]


def set_files(name: tuple[str, str], split: str, mirror: str | None) -> list[File]:
    """From the hub, or from a folder laid out as OWNER--NAME/CONFIG/SPLIT/*.parquet."""
    repo, config = name
    if mirror:
        folder = user_path(mirror) / repo.replace("/", "--") / config / split
        if not (paths := sorted(folder.glob("*.parquet"))):
            raise UserError(f"There is no parquet file in {folder}. Add that split, or leave out --chat-sets.")
        return [local_file(path) for path in paths]
    import datasets

    from nanochat.data.download import raise_if_busy

    datasets.disable_progress_bars()
    try:
        table = datasets.load_dataset(repo, config, split=split, keep_in_memory=False)
    except Exception as error:
        raise_if_busy(error)
        raise UserError(
            f"The {split} split of {repo} cannot be loaded ({first_line(error)}). "
            "Check the network, or give --chat-sets a folder with a copy."
        ) from error
    return [local_file(Path(each["filename"])) for each in table.cache_files]


def set_records(files: list[File]) -> Iterator[Record]:
    return (row for file in files for _, row in read_records(file.path, file.name, Reading(ChatColumns()), Notes()))


def set_conversations(name: tuple[str, str], files: list[File]) -> Iterator[list[Message] | None]:
    """None for one whose turns do not alternate. Joining them would keep stored runs from resuming."""
    for row in set_records(files):
        messages = set_conversation(name, row)
        try:
            turns = checked(messages)
        except ValueError:
            yield None
        else:
            yield turns if len(turns) == len(messages) - (messages[0]["role"] == "system") else None


def multiple_choice(question: str, choices: list[str]) -> str:
    """Each letter follows its choice with no space, so that it is the very token that answers."""
    options = "".join(f"- {choice}={letter}\n" for choice, letter in zip(choices, string.ascii_uppercase, strict=False))
    return f"Multiple choice question: {question}\n{options}\nAnswer with the letter alone."


def set_conversation(name: tuple[str, str], row: Record) -> Any:
    if name == SMOLTALK:
        return row["messages"]
    if name == MMLU:
        return exchange(multiple_choice(row["question"], row["choices"]), string.ascii_uppercase[row["answer"]])
    parts = []
    for index, piece in enumerate(re.split(r"<<([^<>]*)>>", row["answer"])):
        expression, equals, result = piece.rpartition("=")
        kinds = [("python", expression), ("python_output", result)] if equals else [("python", piece)]
        parts += [{"type": kind, "text": text} for kind, text in (kinds if index % 2 else [("text", piece)])]
    return exchange(row["question"], parts)
