"""Reinforcement learning on GSM8K with GRPO. The model does its sums itself here, with no calculator.

python examples/grpo_gsm8k.py --model exported --output_dir rewarded
nanochat import rewarded --run-name rewarded
nanochat eval --model rewarded --tasks GSM8K

Any setting of TRL's GRPOConfig can be given as a flag.
"""

import re
from typing import Any

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

Replies = list[list[dict[str, str]]]


def final_number(text: str) -> float | None:
    found = re.search(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)", text)
    return float(found[1].replace(",", "")) if found else None


def correct(completions: Replies, answer: list[str], **others: Any) -> list[float]:
    pairs = zip(completions, answer, strict=True)
    return [float(final_number(reply[0]["content"]) == final_number(solution)) for reply, solution in pairs]


def answered(completions: Replies, **others: Any) -> list[float]:
    """A small model is seldom right at first, so it gets a little for giving a number at all."""
    return [0.1 * (final_number(reply[0]["content"]) is not None) for reply in completions]


parser = HfArgumentParser(GRPOConfig)
parser.add_argument("--model", required=True, help="a chat model's folder from `nanochat export --format hf`")
parser.add_argument("--data", default="openai/gsm8k", help="the data set, or a local copy of it")
parser.set_defaults(trust_remote_code=True)
settings, given = parser.parse_args_into_dataclasses()

problems = load_dataset(given.data, "main", split="train")
problems = problems.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
trainer = GRPOTrainer(given.model, [correct, answered], settings, train_dataset=problems)
trainer.train()
trainer.save_model()
