"""A checkpoint is a folder of safetensors and JSON, whole once its manifest of checksums is written."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import torch
from safetensors.torch import load_file
from torch import Tensor

from nanochat.errors import UserError, require_format
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.probe import agree, is_reference, seeded_probe
from nanochat.model.seeding import seeded
from nanochat.store.history import History
from nanochat.store.provenance import model_code_sha256
from nanochat.store.records import META_FIELDS, CheckpointMeta, checked
from nanochat.store.storage import Store, file_sha256, json_bytes
from nanochat.text.template_probe import UPSTREAMS, template_probe
from nanochat.text.tokenizer import Tokenizer

FORMAT = 1
MODEL, OPTIMIZER, TOKENIZER = "model.safetensors", "optimizer.safetensors", "tokenizer.json"
META, MANIFEST = "meta.json", "manifest.json"
# The checksums of gpt.py at 1237d57 and eef3ee6, whose checkpoints have no seeded probe.
RELEASED_MODELS = (
    "191f828d33e7a49cbfa889b97059ca00d94c151088cc337e54c3dbb5a939e14d",
    "d6759ef05917ee073beae9934ee4bd59c54fcbff38ab1650108c7b2596e25561",
)
FILES = {MODEL, OPTIMIZER, TOKENIZER, META, MANIFEST}
_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

Contents = Mapping[str, bytes | memoryview]  # by file name


class Damaged(Exception):
    """A checkpoint that is not what its manifest says."""


class OtherCode(UserError):
    """A checkpoint that does not fit the model or the optimizer as they now are."""


class _Listed(TypedDict):
    bytes: int
    sha256: str


class Snapshot:
    """A reusable host copy of some tensors, laid out as a safetensors file so that writing needs no second copy."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        entries, size = {}, 0
        for name in sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)):  # keeps each aligned
            tensor = tensors[name]
            span = [size, size + tensor.nbytes]
            entries[name] = {"dtype": _DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
            size += tensor.nbytes
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header

        # Zeroed now, so that the first save does not pay for the page faults.
        buffer = torch.zeros(len(header) + size, dtype=torch.uint8)
        self.file = buffer.numpy().data
        self.file[: len(header)] = header
        body = buffer[len(header) :]
        self.tensors = {
            name: body[slice(*entry["data_offsets"])].view(tensors[name].dtype).view(tensors[name].shape)
            for name, entry in entries.items()
        }

    @torch.no_grad()
    def take(self, tensors: Mapping[str, Tensor]) -> None:
        for name, copy in self.tensors.items():
            copy.copy_(tensors[name])

    def is_finite(self) -> bool:
        return all(tensor.sum().isfinite() for tensor in self.tensors.values())


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    folder: str

    @property
    def uri(self) -> str:
        return f"{self.store.uri}/{self.folder}".rstrip("/")

    @property
    def order(self) -> tuple[int, int]:
        """The attempt and step that a run's checkpoint is named for. Greater is newer."""
        attempt, step = re.findall(r"\d+", self.folder)[-2:]
        return int(attempt), int(step)

    def write(
        self,
        files: Contents,
        before_commit: Callable[[], None] = lambda: None,
        check: Callable[[], None] = lambda: None,
    ) -> str:
        """Write the files, then the manifest, unless `check` raises along the way. Returns the weights' SHA-256."""
        with ThreadPoolExecutor(1) as hasher:
            hashes = {name: hasher.submit(hashlib.sha256, data) for name, data in files.items()}
            # Small files first: they make the folder visible, so that an abandoned upload is found and pruned.
            for name in sorted(files, key=lambda name: len(files[name])):
                self.store.write(self._key(name), files[name], check)
        listed = {name: {"bytes": len(files[name]), "sha256": hashes[name].result().hexdigest()} for name in files}
        before_commit()
        self.store.write(self._key(MANIFEST), json_bytes({"format": FORMAT, "files": listed}), check)
        return hashes[MODEL].result().hexdigest()

    def files(self) -> dict[str, _Listed]:
        try:
            manifest = json.loads(self.store.read(self._key(MANIFEST)))
            require_format(manifest["format"], FORMAT, self.uri)
            return {name: checked(entry, _Listed) for name, entry in manifest["files"].items()}
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{MANIFEST} is missing or unreadable") from error

    def weights_sha256(self) -> str:
        if listed := self.files().get(MODEL):
            return listed["sha256"]
        raise Damaged(f"{MANIFEST} does not list {MODEL}")

    def check(self, thoroughly: bool) -> None:
        """Raise Damaged unless each file is there at its size; if thorough, with its checksum too."""
        sizes = self.store.sizes(self.folder)
        for name, listed in self.files().items():
            if sizes.get(name) != listed["bytes"]:
                raise Damaged(f"{name} is missing or has the wrong size")
            if thoroughly:
                with self.verified(name):
                    pass

    def drop(self, name: str) -> None:
        """It stays whole without that file."""
        listed = {other: entry for other, entry in self.files().items() if other != name}
        self.store.write(self._key(MANIFEST), json_bytes({"format": FORMAT, "files": listed}))
        self.store.remove(self._key(name))

    def delete(self) -> None:
        """The manifest goes last, so that what a kill leaves of it is still known for ours."""
        self.store.abandon_uploads(self.folder)  # first, since nothing leads to them once the files have gone
        for name in sorted(self.store.sizes(self.folder), key=lambda name: name == MANIFEST):
            self.store.remove(self._key(name))
        self.store.delete(self.folder)

    @contextmanager
    def verified(self, name: str) -> Iterator[Path]:
        try:
            expected = self.files()[name]["sha256"]
            with self.store.as_file(self._key(name)) as path:
                if file_sha256(path) != expected:
                    raise Damaged(f"{name} has the wrong checksum")
                yield path
        except (FileNotFoundError, KeyError) as error:
            raise Damaged(f"{name} is missing") from error

    def meta(self) -> CheckpointMeta:
        with self.verified(META) as path:
            try:
                return checked(json.loads(path.read_bytes()), CheckpointMeta, META_FIELDS)
            except ValueError as error:
                raise Damaged(f"{META} is unreadable: {error}") from error

    def tokenizer(self) -> Tokenizer:
        with self.verified(TOKENIZER) as path:
            tokenizer = Tokenizer.from_json(path.read_bytes())
        if tokenizer.sha256 != self.meta()["data"]["tokenizer_sha256"]:
            raise Damaged(f"{TOKENIZER} is not the tokenizer that the model was trained with")
        return tokenizer

    def config(self) -> ModelConfig:
        try:
            return ModelConfig(**self.meta()["model"])
        except TypeError as error:
            raise OtherCode(f"{self.uri} was saved by other code ({error}). {self.how_to_restore()}") from error

    def model(self) -> GPT:
        """In float32, on the CPU."""
        with seeded(model_seed(self.meta())):
            model = GPT(self.config())
        self.load_into(MODEL, model.state_dict())
        return model

    def matches(self, probe: Callable[[], list[float]]) -> bool | None:
        """Whether today's code computes what the code that saved it did. None if there is no telling."""
        meta, config = self.meta(), self.config()
        if self.has_other_template() or (meta.get("probe") and not agree(meta["probe"], probe())):
            return False
        if meta.get("probe") and meta.get("seeded_probe"):
            return agree(meta["seeded_probe"], seeded_probe(config))
        if meta.get("model_code_sha256") in (None, *RELEASED_MODELS):  # None if imported
            return is_reference(replace(config, ngram_rows=0, key_offset=False))
        return meta["model_code_sha256"] == model_code_sha256() or None

    def has_other_template(self) -> bool:
        return (template := trained_template(self.meta())) is not None and template != template_probe(self.tokenizer())

    def how_to_restore(self) -> str:
        if not self.meta().keys() & {"probe", "seeded_probe"}:
            return "Its run has no stored source, so check out the code that made it."
        return "Add --stored-code (in Python, stored_code=True) to use the code that made it."

    @torch.no_grad()
    def load_into(self, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Copy a file's tensors into those of the same names, whatever their device and dtype. Returns the file's."""
        with self.verified(name) as path:
            stored = load_file(path)
            theirs, ours = ({(key, tensor.shape) for key, tensor in each.items()} for each in (stored, tensors))
            differing = sorted({key for key, _ in theirs ^ ours})
            if differing:
                raise OtherCode(
                    f"{self.uri} was saved by other code: {len(differing)} tensors differ in name or shape "
                    f"({', '.join(differing[:5])}). {self.how_to_restore()}"
                )
            for key, tensor in tensors.items():
                tensor.copy_(stored[key])
        return stored

    def _key(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


def model_seed(meta: CheckpointMeta) -> int:
    return meta.get("model_seed", meta.get("experiment", {}).get("seed", 0))


def trained_template(meta: CheckpointMeta) -> str | None:
    """None for a base model. An import, or a checkpoint of an earlier release, has upstream's."""
    return meta.get("template_probe", UPSTREAMS) if meta.get("chat") else None


def checkpoint_at(store: Store, run_folder: str, attempt: int, step: int) -> Checkpoint:
    """Named for the attempt too, so that no two processes ever write the same key."""
    return Checkpoint(store, f"{run_folder}/checkpoints/attempt{attempt:04d}-step{step:07d}")


def list_checkpoints(store: Store, run_folder: str) -> dict[Checkpoint, bool]:
    """Newest first, each with whether it was committed."""
    folder = f"{run_folder}/checkpoints"
    keys, names = store.sizes(folder), filter(re.compile(r"attempt\d+-step\d+").fullmatch, store.folders(folder))
    found = {Checkpoint(store, f"{folder}/{name}"): f"{name}/{MANIFEST}" in keys for name in names}
    return dict(sorted(found.items(), key=lambda item: item[0].order, reverse=True))


def committed_checkpoints(store: Store, run_folder: str) -> list[Checkpoint]:
    return [each for each, committed in list_checkpoints(store, run_folder).items() if committed]


def prune(newest: Checkpoint, keep: int, run_folder: str, history: History, damaged: Collection[Checkpoint]) -> None:
    """Leave `keep` whole ones, and those of --keep-every. Nothing after `newest` goes, so no later attempt's work."""
    found = list_checkpoints(newest.store, run_folder)
    whole = [each for each, committed in found.items() if committed and each not in damaged]
    kept = [each for each in whole if each.order <= newest.order][:keep]
    kept += {each.order[1]: each for each in reversed(whole) if history.keeps(each.order[1])}.values()  # one a step
    journalled = {event["folder"] for event in history.events("checkpoint")}
    for each in found:
        if each.order < newest.order and each not in kept and _is_understood(each, each.folder in journalled):
            each.delete()
    newest.store.abandon_uploads(newest.folder)  # of a first try that failed


def _is_understood(found: Checkpoint, was_saved: bool) -> bool:
    """Whether it is a checkpoint that this version can read, or a write of ours that never finished."""
    names = set(found.store.sizes(found.folder))
    if MANIFEST not in names:
        return not names or (not was_saved and names <= FILES)
    try:
        return names <= {MANIFEST, *found.files()}
    except (Damaged, UserError):
        return False
