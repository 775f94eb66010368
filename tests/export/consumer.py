"""What a user of transformers does with an export. It imports nothing of ours, so any environment can run it."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 12


def load(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options), tokenizer


@torch.no_grad()
def use(folder, prompts, texts=(), conversations=()):
    model, tokenizer = load(folder)
    found = {"ids": tokenizer(list(texts), split_special_tokens=True).input_ids if texts else []}
    found["chats"] = [tokenizer.apply_chat_template(each, return_dict=True)["input_ids"] for each in conversations]
    batches = {"alone": [tokenizer([prompt], return_tensors="pt") for prompt in prompts]}
    for side in ("left", "right"):
        batches[side] = [tokenizer(prompts, return_tensors="pt", padding=True, padding_side=side)]
    for name, inputs in batches.items():
        found[name] = {"logits": [], "greedy": []}
        for batch in inputs:
            rows = zip(model(**batch).logits, batch.attention_mask.bool(), strict=True)
            found[name]["logits"] += [logits[real] for logits, real in rows]
            tokens = model.generate(**batch, max_new_tokens=NEW_TOKENS, eos_token_id=None)
            found[name]["greedy"] += tokens[:, batch.input_ids.size(1) :].tolist()
    return found


if __name__ == "__main__":
    torch.save(use(**json.loads(Path(sys.argv[1]).read_text())), sys.argv[2])
