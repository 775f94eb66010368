"""Fine-tune an export on conversations with LoRA, and save it with the adapters merged.

python examples/lora.py --model exported --data chats.jsonl --output_dir tuned
nanochat import tuned --run-name tuned --chat

Each row has `messages`. Any setting of TRL's SFTConfig can be given as a flag.
"""

from datasets import load_dataset
from peft import LoraConfig
from transformers import HfArgumentParser
from trl import SFTConfig, SFTTrainer

parser = HfArgumentParser(SFTConfig)
parser.add_argument("--model", required=True, help="a folder from `nanochat export --format hf`")
parser.add_argument("--data", required=True, help="a JSON Lines file")
parser.set_defaults(trust_remote_code=True, assistant_only_loss=True, learning_rate=2e-4)
settings, given = parser.parse_args_into_dataclasses()

chats = load_dataset("json", data_files=given.data, split="train")
adapters = LoraConfig(task_type="CAUSAL_LM", target_modules=["q", "k", "v", "out", "up", "down"])
trainer = SFTTrainer(given.model, settings, train_dataset=chats, peft_config=adapters)
trainer.train()
if trainer.is_world_process_zero():
    trainer.model.merge_and_unload().save_pretrained(settings.output_dir)
    trainer.processing_class.save_pretrained(settings.output_dir)
