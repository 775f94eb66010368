"""A model for transformers or for MLflow, with the source that computes it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nanochat.config import Execution
from nanochat.errors import RunFailed, UserError, first_line
from nanochat.export import mlflow_model
from nanochat.export.portable import read_portable
from nanochat.loading import stand_in_run
from nanochat.store.records import CheckpointMeta
from nanochat.store.run import Run
from nanochat.store.source import own_source
from nanochat.store.storage import locked
from nanochat.tracking.mlflow.view import MlflowView


def export_hugging_face(name: str, store: str | None, stored_code: bool, folder: Path) -> float:
    """Returns how far the export's logits are from the model's."""
    from nanochat.export.hugging_face import write_hugging_face
    from nanochat.export.model_card import model_card

    with _filling(folder) as staging:
        run, portable = read_portable(name, store, stored_code)
        parameters = sum(tensor.numel() for tensor in portable.model.state_dict().values())
        history, data = run.history() if run else None, list(_training_data(portable.meta, run))
        card = model_card(portable.meta, history, data, parameters, portable.weights_sha256)
        return write_hugging_face(staging, portable, card)


def export_mlflow(name: str, store: str | None, stored_code: bool, folder: Path) -> float:
    MlflowView()  # turns its telemetry off
    with _filling(folder) as staging:
        return mlflow_model.save_model(staging, read_portable(name, store, stored_code)[1])


def log_model(name: str, store: str | None, stored_code: bool = False, view: MlflowView | None = None) -> str:
    """Returns the logged model's URI."""
    (view := view or MlflowView()).check_uri()
    run, portable = read_portable(name, store, stored_code)
    run = run or stand_in_run(name, portable.meta["run"], portable.weights_sha256, portable.meta, store)
    try:
        return mlflow_model.log_model(view, run.history(), portable)
    except (UserError, RunFailed):
        raise
    except Exception as error:
        raise RunFailed(f"MLflow at {view.uri} did not take the model ({first_line(error)}).") from error


def check_can_log(execution: Execution) -> None:
    """Before training."""
    if not execution.tracking:
        raise UserError(
            "--log-model needs tracking, which is off; on a spot VM, it needs MLFLOW_TRACKING_URI. Turn it on, or "
            "leave the flag out and log the model afterwards with `nanochat export --model NAME --format mlflow`."
        )
    mlflow_model.loader(own_source()).requirements()


def _training_data(meta: CheckpointMeta, run: Run | None) -> Iterator[str | None]:
    """The --data of the run and of each ancestor. None stands for those of which there is no record."""
    experiment, seen = meta["experiment"], set[str]()
    is_known = "rows_sha256" in meta["data"]  # an import does not know its text
    while True:
        yield experiment["data"] if is_known else None
        if not (base := experiment.get("base_run")):
            return
        parent = Run(run.store, base).read() if run and base not in seen else None
        if not parent or parent.record["id"] != experiment["base_id"]:
            break
        experiment, is_known = parent.record["experiment"], parent.record.get("source") != "imported"
        seen.add(base)
    yield None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other exports out of the folder. One that was made for nothing goes again."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{folder} cannot be written ({error.strerror}). Give another folder.") from error
    with locked(folder, wait=False) as is_free:
        if not is_free:
            raise UserError(f"Another export is writing to {folder}. Give another folder.")
        try:
            yield
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A place whose files go to the folder if the block succeeds. Hidden files, such as a clone's .git, may stay."""
    with claimed(folder):
        if any(folder.glob("[!.]*")):
            raise UserError(f"{folder} is not empty. Give a new folder.")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            yield Path(staging)
            for path in list(Path(staging).iterdir()):
                path.rename(folder / path.name)
