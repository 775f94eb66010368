"""What a corpus's size means for a run, said before any row is packed."""

import logging
from typing import Any

from nanochat.errors import UserError
from nanochat.plan import Plan

USEFUL_EPOCHS = 4  # repeats are nearly as good as new text up to here (Muennighoff et al., 2023)
SHORT_DOCUMENT_BYTES = 16

log = logging.getLogger(__name__)


def report_reading(name: str, summary: dict[str, Any]) -> None:
    for note in summary["notes"]:
        log.warning("%s", note)
    documents, empty = summary["documents"], summary["empty_documents"]
    if empty:
        log.warning(
            "Skipped as null or empty: %s of the %s documents in %s.", f"{empty:,}", f"{documents + empty:,}", name
        )
    for key, why in (("marked", "their split marks them as held out"), ("copies", "the validation text has them too")):
        if summary.get(key):
            log.info("%s documents of %s are left out, since %s.", f"{summary[key]:,}", name, why)
    if (mean := (summary["train_bytes"] + summary["validation_bytes"]) / documents) < SHORT_DOCUMENT_BYTES:
        log.warning("The documents in %s have %.0f bytes each. If the column is wrong, give --text-column.", name, mean)


def check_size(tokens: int, context: int, plan: Plan) -> None:
    """`tokens` is about how many the training text has."""
    if tokens < plan.total_batch_size:
        rows = 1 << max((tokens // context // 8).bit_length() - 1, 0)
        smaller = f"--total-batch-size {rows * context} --num-iterations {USEFUL_EPOCHS * tokens // (rows * context)}"
        raise UserError(
            f"The training text has about {tokens:,} tokens, less than one step of {plan.total_batch_size:,}. "
            f"Add text, or use {smaller if tokens >= context else 'a shorter --max-seq-len and --total-batch-size'}; "
            "--preset main is a small model to start from."
        )
    if plan.tokens > USEFUL_EPOCHS * tokens:
        log.warning(
            "The training text has about %s tokens, so this run makes some %s epochs and may learn it by heart. "
            "Add text, or use --num-iterations %d for %d epochs.",
            *(f"{tokens:,}", f"{plan.tokens / tokens:,.0f}"),
            *(USEFUL_EPOCHS * tokens // plan.total_batch_size, USEFUL_EPOCHS),
        )
