"""What a user of TRL and PEFT does with the export in `out`. It imports nothing of ours, and reports to found.pt."""

import runpy
import sys
from pathlib import Path

import torch
from consumer import load
from datasets import load_dataset
from peft import LoraConfig
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"max_steps": 2, "use_cpu": True}
TOKENS = torch.arange(32)[None] ** 2 % 300
found = {"logits": {}, "losses": {}}
chats, pairs = (load_dataset("json", data_files=name, split="train") for name in ("chats.jsonl", "pairs.jsonl"))
tokenizer = load("out")[1]


def train(kind, settings, rows, **options):
    trainer = kind(load("out")[0], args=settings, train_dataset=rows, processing_class=tokenizer, **options)
    trainer.train()
    return trainer


def one_batch():
    """The loss and the gradient's norm, by each way of computing them."""
    rows = [{"input_ids": ids, "labels": ids} for ids in map(tokenizer.encode, ("Hi", "My kite rose over the hill"))]
    rows, exact = type(chats).from_list(rows), SMALL | {"max_steps": 1, "logging_steps": 1, "bf16": False}
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    padded = {"data_collator": DataCollatorForSeq2Seq(tokenizer)}
    evaluated = padded | {"eval_dataset": rows}
    for name, kind, settings, options in [
        ("whole", Trainer, TrainingArguments("scratch", **exact), padded),
        ("accumulated", Trainer, TrainingArguments("scratch", **exact | split), padded),
        ("smoothed", Trainer, TrainingArguments("scratch", label_smoothing_factor=1e-7, **exact), padded),
        ("evaluated", Trainer, TrainingArguments("scratch", eval_strategy="steps", **exact), evaluated),
        ("trl", SFTTrainer, SFTConfig("scratch", **exact), {}),
        ("trl, packed", SFTTrainer, SFTConfig("scratch", packing=True, **exact), {}),
    ]:
        first = train(kind, settings, rows, **options).state.log_history[0]
        found["losses"][name] = [first["loss"], first["grad_norm"]]


def letters(completions, **others):
    return [reply[0]["content"].count("e") / max(len(reply[0]["content"]), 1) for reply in completions]


def with_defaults():
    prompts, short = pairs.select_columns("prompt"), SMALL | {"max_completion_length": 8}
    train(SFTTrainer, SFTConfig("sft", **SMALL), chats).save_model()
    train(DPOTrainer, DPOConfig("dpo", trust_remote_code=True, **SMALL), pairs).save_model()  # it loads a second copy
    train(GRPOTrainer, GRPOConfig("grpo", **short), prompts, reward_funcs=letters).save_model()
    adapted = train(SFTTrainer, SFTConfig("lora", **SMALL), chats, peft_config=LoraConfig()).model
    found["unmerged"] = adapted(TOKENS).logits
    merged = adapted.merge_and_unload()
    found["merged"] = merged(TOKENS).logits
    merged.save_pretrained("lora"), tokenizer.save_pretrained("lora")

    longer = GRPOConfig("rewarded", **short | {"max_steps": 40, "learning_rate": 3e-3, "logging_steps": 10})
    (trainer := train(GRPOTrainer, longer, prompts, reward_funcs=letters)).save_model()
    found["rewards"] = [line["reward"] for line in trainer.state.log_history if "reward" in line]


def examples():
    for name, *more in [
        ("lora", "--data=chats.jsonl"),
        ("dpo", "--data=pairs.jsonl"),
        ("grpo_gsm8k", "--data=gsm8k", "--max_completion_length=12"),
    ]:
        sys.argv = [name, "--model=out", f"--output_dir=example-{name}", "--max_steps=2", "--use_cpu", *more]
        ended = runpy.run_path(EXAMPLES / f"{name}.py")
    replies = [[{"content": text}] for text in ("so #### 1,200", "#### 7", "1200")]
    found["graded"] = [ended[name](replies, answer=["#### 1200"] * 3) for name in ("correct", "answered")]


one_batch(), with_defaults(), examples()
for folder in sys.orig_argv[2:]:
    found["logits"][folder] = load(folder)[0](TOKENS).logits.detach()
torch.save(found, "found.pt")
