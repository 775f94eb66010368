"""How well a chat model answers: three multiple-choice sets, and grade-school arithmetic."""

import random
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

from nanochat.config import Sampling
from nanochat.data.cache import Progress
from nanochat.data.chat.sets import GSM8K, MMLU, Record, multiple_choice, set_files, set_records
from nanochat.evals.core.prompts import Candidate
from nanochat.evals.core.scorer import score
from nanochat.model.generate import complete
from nanochat.model.gpt import GPT
from nanochat.store.attempt import Attempt
from nanochat.store.provenance import code_sha256
from nanochat.store.records import Event, TaskScore
from nanochat.store.storage import fingerprint
from nanochat.text.conversation import render_prompt
from nanochat.text.tokenizer import Tokenizer

CHAT_TASKS = {
    "ARC-Easy": ("allenai/ai2_arc", "ARC-Easy"),
    "ARC-Challenge": ("allenai/ai2_arc", "ARC-Challenge"),
    "MMLU": MMLU,
    "GSM8K": GSM8K,
}
ANSWER_TOKENS = 256
QUESTIONS_AT_ONCE = {"choices": 512, "written": 32}


@dataclass(frozen=True)
class Question:
    prompt: str
    answer: str
    choices: int = 0  # none for a written answer


def load_questions(label: str, mirror: str | None, limit: int) -> list[Question]:
    rows = list(set_records(set_files(CHAT_TASKS[label], "test", mirror)))
    random.Random(1337).shuffle(rows)  # MMLU comes sorted by subject
    return [_question(label, row) for row in (rows if limit < 0 else rows[:limit])]


def _question(label: str, row: Record) -> Question:
    if label == "GSM8K":
        return Question(row["question"], final_number(row["answer"]) or "")
    if label == "MMLU":
        choices, gold = row["choices"], row["answer"]
    else:  # ARC's labels are sometimes 1 to 4, so only their order counts
        choices, gold = row["choices"]["text"], row["choices"]["label"].index(row["answerKey"])
    return Question(multiple_choice(row["question"], choices), string.ascii_uppercase[gold], len(choices))


def final_number(text: str) -> str | None:
    found = re.search(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)", text)
    return f"{float(found[1].replace(',', '')):.12g}" if found else None


def answers(model: GPT, tokenizer: Tokenizer, questions: Sequence[Question]) -> list[str | None]:
    """The likeliest of the letters on offer, or the number after #### in a greedy reply with the calculator."""
    prompts = [render_prompt(tokenizer, [{"role": "user", "content": question.prompt}]) for question in questions]
    if not questions[0].choices:
        replies = complete(model, prompts, Sampling(temperature=0, max_tokens=ANSWER_TOKENS), tokenizer)
        return [final_number(tokenizer.decode(reply)) for reply in replies]
    letters = [tokenizer.encode(letter) for letter in string.ascii_uppercase]
    examples = [
        [Candidate(prompt + letter, len(prompt)) for letter in letters[: question.choices]]
        for prompt, question in zip(prompts, questions, strict=True)
    ]
    return [string.ascii_uppercase[scores.index(min(scores))] for scores in score(model, examples)]


def evaluate_chat(
    model: GPT,
    tokenizer: Tokenizer,
    weights_sha256: str,
    tasks: dict[str, list[Question]],
    attempt: Attempt,
    progress: Progress,
) -> Event:
    known = {event["key"]: event["accuracy"] for event in attempt.history().results("chat_task")}
    results, keys = dict[str, TaskScore](), []
    for label, questions in tasks.items():
        keys.append(key := fingerprint(weights_sha256, str(model.dtype), code_sha256(), repr(questions)))
        if key not in known:
            right, at_once = 0, QUESTIONS_AT_ONCE["choices" if questions[0].choices else "written"]
            for start in range(0, len(questions), at_once):
                batch = questions[start : start + at_once]
                given = answers(model, tokenizer, batch)
                right += sum(each == question.answer for each, question in zip(given, batch, strict=True))
                progress(label, start + len(batch), len(questions))
            known[key] = right / len(questions)
            attempt.journal.append("chat_task", key=key, label=label, accuracy=known[key])
        chance = sum(question.choices and 1 / question.choices for question in questions) / len(questions)
        results[label] = {"accuracy": known[key], "baseline": chance, "examples": len(questions)}
    return {"key": fingerprint(keys), "chat_tasks": results}
