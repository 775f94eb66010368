"""A trained model together with the source that computes it, ready to be written for another program."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nanochat.checkpoint import MODEL, Checkpoint, OtherCode, model_seed
from nanochat.errors import RunFailed
from nanochat.loading import from_newest_whole, locate, model_source, stored_model
from nanochat.model.gpt import GPT
from nanochat.model.probe import probe
from nanochat.store.bundle import bundle
from nanochat.store.records import CheckpointMeta
from nanochat.store.run import Run
from nanochat.store.source import Files, own_source
from nanochat.text.tokenizer import Tokenizer

TOLERANCE = 1e-4
MOST_POSITIONS = 1024  # past the usual short window


@dataclass(frozen=True)
class Portable:
    model: GPT  # in float32, on the CPU
    dtypes: dict[str, torch.dtype]  # of its tensors, as they were stored
    tokenizer: Tokenizer
    meta: CheckpointMeta
    weights_sha256: str
    source: Files

    def described(self) -> dict[str, Any]:
        """What a loader builds the model from."""
        return {"gpt": asdict(self.model.config), "model_seed": model_seed(self.meta)}

    def save_weights(self, path: Path, prefix: str = "", head_rows: int | None = None) -> None:
        """With every buffer, since a loader may build the model without values."""
        tensors = dict(self.model.named_buffers()) | self.model.state_dict(keep_vars=True)
        head = set(self.model.head.parameters())
        tensors = {name: each.data[:head_rows] if each in head else each.data for name, each in tensors.items()}
        copies = {
            prefix + name: each.to(self.dtypes.get(name, each.dtype), copy=True) for name, each in tensors.items()
        }
        path.touch()
        usual_mode = path.stat().st_mode  # safetensors would leave a file that only its owner can read
        save_file(copies, path, metadata={"format": "pt"})
        path.chmod(usual_mode)


def read_portable(name: str, store: str | None, stored_code: bool) -> tuple[Run | None, Portable]:
    run, _ = locate(name, store)
    return from_newest_whole(name, store, partial(_with_stored_code, run) if stored_code else _with_own_code)


def _with_own_code(source: Checkpoint) -> Portable:
    """Today's code, so long as it computes what the run's did. A store's code never runs unasked."""
    with suppress(OtherCode):
        portable = _portable(source, source.model(), own_source())
        if source.matches(partial(probe, portable.model)):
            return portable
    raise OtherCode(
        f"The model's code has changed since {source.meta()['run']} was trained, so it cannot go with it. "
        + source.how_to_restore()
    )


def _with_stored_code(run: Run | None, source: Checkpoint) -> Portable:
    """The run's model, under today's wrappers."""
    theirs = model_source(run, source)
    with bundle(theirs, GPT.__module__).imported() as stored:
        return _portable(source, stored_model(stored.__package__, source), {**own_source(), **theirs})


def _portable(source: Checkpoint, model: GPT, code: Files) -> Portable:
    dtypes = {name: tensor.dtype for name, tensor in source.load_into(MODEL, model.state_dict()).items()}
    return Portable(model.eval(), dtypes, source.tokenizer(), source.meta(), source.weights_sha256(), code)


@torch.no_grad()
def logit_error(model: GPT, logits_of: Callable[[Tensor], Tensor]) -> float:
    """The largest difference between a copy's logits and the model's. Raises unless it is only rounding."""
    config = model.config
    tokens = torch.arange(min(config.context, MOST_POSITIONS))[None] ** 2 * 7919 % config.vocab_size
    error = float((logits_of(tokens) - model.logits(model(tokens))).abs().max())
    if not error <= TOLERANCE:
        raise RunFailed(
            f"The copy's logits differ from the model's by {error:.2g}, so it was not kept. The model must keep "
            "its tensors as parameters or buffers, and draw no random numbers in a pass."
        )
    return error
