"""Tune an export on preferences with DPO.

python examples/dpo.py --model exported --data pairs.jsonl --output_dir preferred
nanochat import preferred --run-name preferred

Each row has `prompt`, `chosen` and `rejected`, as lists of messages. Any setting of TRL's DPOConfig can be a flag.
"""

from datasets import load_dataset
from transformers import HfArgumentParser
from trl import DPOConfig, DPOTrainer

parser = HfArgumentParser(DPOConfig)
parser.add_argument("--model", required=True, help="a folder from `nanochat export --format hf`")
parser.add_argument("--data", required=True, help="a JSON Lines file")
parser.set_defaults(trust_remote_code=True)
settings, given = parser.parse_args_into_dataclasses()

trainer = DPOTrainer(given.model, args=settings, train_dataset=load_dataset("json", data_files=given.data)["train"])
trainer.train()
trainer.save_model()
