"""The CORE score of a model, task by task, resuming from whatever the journal already holds."""

import math
import statistics
from collections.abc import Sequence

from nanochat.data.cache import Progress, no_progress
from nanochat.device.context import RankContext
from nanochat.device.ranks import Ranks
from nanochat.evals.core.prompts import candidates
from nanochat.evals.core.scorer import Model, Score, score
from nanochat.evals.core.tasks import LANGUAGE_MODELING, Task
from nanochat.store.provenance import code_sha256
from nanochat.store.records import Event, TaskScore
from nanochat.store.storage import fingerprint
from nanochat.text.tokenizer import Encoder

EXAMPLES_AT_ONCE = 1024  # bounds the memory of tokenized prompts, and leaves plenty to sort by length


def evaluate_core(
    model: Model,
    tokenizer: Encoder,
    weights_sha256: str,
    tasks: Sequence[Task],
    limit: int,
    context: RankContext,
    progress: Progress,
) -> Event:
    earlier = context.ask_leader(lambda attempt: list(attempt.history().results("core_task")))
    known, ranks = {event["key"]: event["accuracy"] for event in earlier}, context.ranks
    scored_by = (weights_sha256, str(model.dtype), code_sha256())
    results, keys = dict[str, TaskScore](), []
    for number, task in enumerate(tasks, 1):
        keys.append(key := fingerprint(scored_by, task.identity()))
        if key not in known:
            known[key] = accuracy(model, tokenizer, task, f"CORE {number}/{len(tasks)} {task.label}", progress, ranks)
            context.record("core_task", key=key, label=task.label, accuracy=known[key])
        results[task.label] = {
            "accuracy": known[key],
            "centered": (known[key] - task.baseline) / (1 - task.baseline),
            "stderr": math.sqrt(known[key] * (1 - known[key]) / task.examples) / (1 - task.baseline),
            "baseline": task.baseline,
            "examples": task.examples,
        }
    return {
        "key": fingerprint(keys),
        "core": statistics.fmean(result["centered"] for result in results.values()),
        "core_stderr": math.hypot(*(result["stderr"] for result in results.values())) / len(results),
        "max_per_task": limit,
        "tasks": results,
    }


def accuracy(
    model: Model,
    tokenizer: Encoder,
    task: Task,
    what: str = "",
    progress: Progress = no_progress,
    ranks: Ranks = Ranks(),
) -> float:
    own, right = range(task.examples)[ranks.share_of(task.examples)], 0
    with ranks.together():
        for start in range(0, len(own), EXAMPLES_AT_ONCE):
            indices = own[start : start + EXAMPLES_AT_ONCE]
            examples = [candidates(task, index, tokenizer) for index in indices]
            share = (len(indices) - 1) / sum(map(len, examples))
            scores = score(model, examples, lambda done: progress(what, start + int(done * share), len(own)))  # noqa: B023
            right += sum(is_right(task, index, each) for index, each in zip(indices, scores, strict=True))
    progress(what, len(own), len(own))
    return sum(ranks.gather(right)) / task.examples


def is_right(task: Task, example: int, scores: list[Score]) -> bool:
    if task.kind == LANGUAGE_MODELING:
        return scores[0].all_argmax
    return bool(min(range(len(scores)), key=lambda index: scores[index].mean_loss) == task.rows[example]["gold"])
