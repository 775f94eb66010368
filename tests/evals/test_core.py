"""CORE's prompts and scorer."""

import gc
import hashlib
import json
import random
import string

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from helpers import documents, reference, shared
from models import lively_model
from nanochat.errors import UserError
from nanochat.evals.core import scorer
from nanochat.evals.core.bundle import load_tasks
from nanochat.evals.core.evaluate import accuracy, is_right
from nanochat.evals.core.prompts import Candidate, candidates, render
from nanochat.evals.core.scorer import score
from nanochat.evals.core.tasks import FIELDS, read_task
from nanochat.evals.hugging_face import load_hugging_face
from nanochat.text.tokenizer import Tokenizer
from tasks import jsonl, rows_of

CORE = reference("core")


@pytest.fixture(scope="module")
def real_tasks():
    return load_tasks(str(shared("eval_bundle.zip")), [], 500)


@pytest.fixture(scope="module")
def gpt2():
    shared("eval_bundle.zip")
    return load_hugging_face("openai-community/gpt2", torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(documents(200, 0), 320)


@torch.no_grad()
def plain_score(model, candidate):
    """One candidate, one pass, logits everywhere."""
    tokens = torch.tensor(candidate.tokens)
    logits = model.logits(model(tokens[None, :-1]))[0, candidate.scored_from - 1 :]
    targets = tokens[candidate.scored_from :]
    return F.cross_entropy(logits, targets).item(), bool(len(targets) and (logits.argmax(-1) == targets).all())


def assert_scored_plainly(model, examples):
    for example, scores in zip(examples, score(model, examples), strict=True):
        for candidate, actual in zip(example, scores, strict=True):
            loss, all_argmax = plain_score(model, candidate)
            assert actual == (pytest.approx(loss, abs=2e-4, nan_ok=True), all_argmax)


def test_all_22_tasks_render_upstreams_prompts(real_tasks):
    actual = {}
    for task in real_tasks:
        prompts = b"".join(prompt.encode() + b"\0" for index in range(task.examples) for prompt in render(task, index))
        actual[task.label] = task.examples, hashlib.sha256(prompts).hexdigest()
    assert actual == {
        label: (each["examples"], each["sha256_of_prompts"]) for label, each in CORE["at_max_per_task_500"].items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("label", CORE["at_max_per_task_500"])
def test_gpt2_scores_the_first_examples_as_upstream_does(real_tasks, gpt2, label):
    (model, tokenizer), task = gpt2, next(task for task in real_tasks if task.label == label)
    expected = CORE["at_max_per_task_500"][label]["first_examples"]
    examples = [candidates(task, index, tokenizer) for index in range(len(expected))]
    for index, scores in enumerate(score(model, examples)):
        assert [len(candidate.tokens) for candidate in examples[index]] == expected[index]["tokens"]
        assert [each.mean_loss for each in scores] == pytest.approx(expected[index]["mean_loss"], abs=1e-3)
        assert is_right(task, index, scores) == expected[index]["correct"]


@pytest.mark.slow
def test_gpt2_has_upstreams_accuracies(cli):
    expected = CORE["accuracy_on_all_examples"]
    options = ("--eval-bundle", shared("eval_bundle.zip"), "--dtype", "float32", "--tracking", "0", "--json")
    result = cli("eval", "--model", "hf:openai-community/gpt2", "--tasks", ",".join(expected), *options).json
    for label, task in result["tasks"].items():
        assert task["accuracy"] == pytest.approx(expected[label], abs=1.001 / task["examples"])


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize(("shots", "longer_than"), [(0, 0), (4, 128), (12, 256)])
def test_the_batched_cached_scorer_agrees_with_the_plain_one(tokenizer, kind, shots, longer_than):
    task = read_task(jsonl(rows_of(kind, 30)), "here", "task", 12, kind, shots)
    examples = [candidates(task, index, tokenizer) for index in range(task.examples)]
    assert max(len(example[0].tokens) for example in examples) > longer_than  # the window, then the context
    assert_scored_plainly(lively_model(), examples)


@given(
    st.lists(
        st.lists(
            st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=9), st.integers(1, 9)), min_size=1, max_size=4
        ),
        max_size=6,
    ),
    st.integers(1, 60),
)
def test_any_overlap_of_candidates_under_any_budget(shapes, budget):
    examples = [[Candidate([0, *ids], min(start, len(ids) + 1)) for ids, start in example] for example in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(scorer.BATCH_TOKENS, "cpu", budget)
        assert_scored_plainly(lively_model(vocab_size=3), examples)


def test_a_shared_prefix_is_run_once_and_the_head_only_where_scored():
    model, seen = lively_model(), {"tokens": 0, "logits": 0}
    model.register_forward_pre_hook(lambda _, inputs: seen.update(tokens=seen["tokens"] + inputs[0].numel()))
    logits = model.logits
    model.logits = lambda hidden: seen.update(logits=seen["logits"] + len(hidden)) or logits(hidden)
    score(model, [[Candidate([7] * 200 + [choice] * 9, 200) for choice in range(4)]])
    assert seen == {"tokens": 200 + 4 * 8, "logits": 4 * 9}


def test_a_batch_that_does_not_fit_is_split():
    def small_memory(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model = lively_model()
    model.register_forward_pre_hook(small_memory)
    assert_scored_plainly(model, [[Candidate([first] * 20, 18)] for first in range(9)])


def test_the_order_of_a_users_choices_does_not_matter(tokenizer):
    rows = [{"query": "q", "choices": choices, "gold": choices.index("a")} for choices in (["a", "a b"], ["a b", "a"])]
    assert accuracy(lively_model(), tokenizer, read_task(jsonl(rows), "here", "task", -1)) in (0, 1)


def test_a_prompt_twenty_times_the_context():
    prompt = random.Random(0).choices(range(300), k=20 * 256)
    assert_scored_plainly(lively_model(), [[Candidate([*prompt, choice, 5, 6], len(prompt)) for choice in (1, 2)]])


@pytest.mark.parametrize("limit", [1, 5])
def test_a_limit_below_the_number_of_shots(tokenizer, limit):
    rows = rows_of("language_modeling", 40)
    task = read_task(jsonl(rows), "here", "task", limit, shots=10)
    assert task.examples == limit and len(task.rows) == 11
    for index in range(limit):
        assert sorted(map(str, [task.rows[index], *task.shots_for(index)])) == sorted(map(str, task.rows))
    assert 0 <= accuracy(lively_model(), tokenizer, task) <= 1


def test_memory_levels_off_over_a_thousand_examples(tokenizer):
    task, held = read_task(jsonl(rows_of("multiple_choice", 1000)), "here", "task", -1, shots=1), {}

    def count_tensors(what, done, total):
        if done // 250 not in held:
            gc.collect()
            held[done // 250] = sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)

    gc.freeze()  # so that only what is made from here on is looked at
    accuracy(lively_model(), tokenizer, task, progress=count_tensors)
    assert len(held) == 5 and max(held.values()) == held[0]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_task_files_as_people_save_them(save):
    rows = [{"query": "caf\u00e9\u2028?", "choices": ["a", "b"], "gold": 1}, *rows_of("multiple_choice", 3)]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    assert read_task(save(text), "here", "task", -1).rows == read_task(jsonl(rows), "here", "task", -1).rows


json_values = st.recursive(
    st.none() | st.integers(-1, 2) | st.text(string.printable, max_size=3), st.lists, max_leaves=4
)
row_keys = st.sampled_from(["query", "choices", "gold", "context", "continuation", "context_options"])


@given(st.binary() | st.lists(st.dictionaries(row_keys, json_values)).map(jsonl))
def test_any_bytes_give_a_usable_task_or_a_clear_error(data):
    try:
        task = read_task(data, "the-file", "task", -1)
    except UserError as error:
        assert "the-file" in str(error)
    else:
        assert all(render(task, index) for index in range(task.examples))
