"""The checkpoint that a branch or a fine-tuning starts from."""

import hashlib
import logging
from dataclasses import dataclass

from nanochat.checkpoint import MODEL, OPTIMIZER, Checkpoint, Damaged, OtherCode
from nanochat.data.prepare import Data
from nanochat.errors import UserError
from nanochat.store.records import Parent, RunRecord
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.step import Tensors

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    parent: Parent
    checkpoint: Checkpoint | None  # None once the run has checkpoints of its own
    tokenizer: Tokenizer

    @property
    def trained(self) -> list[str]:
        return self.parent.get("trained", [])

    def check_moments(self, record: RunRecord) -> None:
        """Of a run that has yet to save, so that it starts as its record says."""
        now = self.parent.get("fresh_moments")
        if "parent" in record and record["parent"].get("fresh_moments", now) != now:
            raise UserError(
                f"The optimizer's state in {self.parent['name']} has been {'removed' if now else 'restored'} since "
                f"{record['name']} was started from it. Give another --run-name."
            )

    def fill(self, tensors: Tensors) -> int:
        """Returns how many steps the optimizer's moments have taken."""
        assert self.checkpoint
        try:
            self.checkpoint.load_into(MODEL, tensors[MODEL])
            if OPTIMIZER in self.checkpoint.files():
                try:
                    self.checkpoint.load_into(OPTIMIZER, tensors[OPTIMIZER])
                    return self.checkpoint.meta().get("earlier_steps", 0) + self.parent["step"]
                except OtherCode:
                    log.warning("The optimizer's buffers have changed since %s.", self.parent["name"])
        except Damaged as error:
            raise UserError(f"The base model {self.checkpoint.uri} is damaged: {error}. Restore it.") from error
        log.info("The optimizer starts with fresh moments.")
        return 0

    def warn_of_repeats(self, data: Data, text: str, first_step: int) -> None:
        name = self.parent["name"]
        if not first_step and text in self.parent["texts"]:
            log.warning("An ancestor of this run has trained on this text, so its rows are repeated.")
        elif not first_step:
            log.info("Training starts at this text's first row. Any of it that %s has seen is seen again.", name)
        elif self.checkpoint and not self._has_the_parents_rows(data, text):
            log.warning("The rows are not known to be in %s's order, so some of its text may be repeated.", name)

    def _has_the_parents_rows(self, data: Data, text: str) -> bool:
        """More shards, or a longer run, leave the first rows as they were."""
        assert self.checkpoint
        meta, rows = self.checkpoint.meta(), data.train.tokens
        context = meta["experiment"]["max_seq_len"]
        count = meta["plan"]["num_iterations"] * meta["plan"]["total_batch_size"] // context
        if len(rows) < count:
            return text == self.parent["texts"][0] and rows.shape[1] == context + 1
        return hashlib.sha256(rows[:count].data).hexdigest() == meta["data"].get("rows_sha256")
