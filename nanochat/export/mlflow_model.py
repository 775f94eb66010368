"""A trained model in MLflow's format, and as a logged model of its run."""

import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanochat.config import Sampling
from nanochat.export.portable import Portable, logit_error
from nanochat.store.bundle import Bundle, bundle
from nanochat.store.history import History
from nanochat.store.source import Files
from nanochat.store.storage import json_bytes
from nanochat.tracking.mlflow.metrics import sync_models
from nanochat.tracking.mlflow.view import MlflowView

if TYPE_CHECKING:
    from mlflow.models import Model, ModelSignature

NAME = "model"  # as in runs:/ID/model


def loader(source: Files) -> Bundle:
    return bundle(source, "nanochat.export.pyfunc")


def save_model(folder: Path, portable: Portable, described: "Model | None" = None) -> float:
    """Loads it again, and returns how far its logits are from the model's."""
    import mlflow.pyfunc

    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # or the working folder's lock file would replace our pins
    code, is_chat_model = loader(portable.source), portable.meta.get("chat", False)
    about = {"name": portable.meta["run"], "chat": is_chat_model, **portable.described()}
    example = {"messages": [{"role": "user", "content": "Hi"}]} if is_chat_model else ["The"]
    with tempfile.TemporaryDirectory() as staging, code.imported() as pyfunc:
        (data := Path(staging, "model")).mkdir()
        (data / "model.json").write_bytes(json_bytes(about))
        (data / "tokenizer.json").write_bytes(portable.tokenizer.to_json())
        portable.save_weights(data / "model.safetensors")
        copy = pyfunc._load_pyfunc(data).engine.model.cpu()
        error = logit_error(portable.model, lambda tokens: copy.logits(copy(tokens)))
        mlflow.pyfunc.save_model(
            folder,
            loader_module=f"{code.package}.{code.entry}",
            data_path=data,
            code_paths=[str(code.write(Path(staging, code.package)))],
            mlflow_model=described,
            signature=_signature(is_chat_model, pyfunc.NO_SEED),
            input_example=(example, {"max_tokens": 8}),
            pip_requirements=code.requirements(),
        )
    return error


def log_model(view: MlflowView, history: History, portable: Portable) -> str:
    """Returns the model's URI. The same weights and code are logged only once."""
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model

    client, row_id, step = view.client, view.sync(history), portable.meta["step"]
    row = client.get_run(row_id)
    tags = {"nanochat.weights_sha256": portable.weights_sha256, "nanochat.code": loader(portable.source).package}
    same = " AND ".join(["status = 'READY'", *(f"tags.`{key}` = '{value}'" for key, value in tags.items())])
    own = {output.model_id for output in row.outputs.model_outputs} if row.outputs else set()
    found = [each for each in client.search_logged_models([row.info.experiment_id], same) if each.model_id in own]
    if found:
        model_id = found[0].model_id
    else:
        model = client.create_logged_model(row.info.experiment_id, NAME, row_id, tags, row.data.params)
        model_id = model.model_id
        try:
            with tempfile.TemporaryDirectory() as folder:
                described = Model(model.artifact_location, row_id, model_uuid=model_id, model_id=model_id)
                save_model(Path(folder), portable, described)
                client.log_model_artifacts(model_id, folder)
            client.log_outputs(row_id, [LoggedModelOutput(model_id, step)])
            client.finalize_logged_model(model_id, "READY")
        except BaseException:
            with suppress(Exception):
                client.delete_logged_model(model_id)
            raise
    sync_models(client, client.get_run(row_id))
    return f"models:/{model_id}"


def _signature(is_chat_model: bool, no_seed: int) -> "ModelSignature":
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, Object, ParamSchema, ParamSpec, Property, Schema

    text = Schema([ColSpec("string")])
    messages = Array(Object([Property("role", "string"), Property("content", "string")]))
    # MLflow makes a list of texts into a table whose column is the number 0, and drops a column that is not declared.
    columns: dict[Any, Any] = {0: "string", "prompt": "string", "messages": messages}
    chat = Schema([ColSpec(kind, name, required=False) for name, kind in columns.items()])
    defaults = asdict(Sampling()) | {"seed": no_seed}
    params = [
        ParamSpec(key, "double" if isinstance(value, float) else "long", value) for key, value in defaults.items()
    ]
    return ModelSignature(chat if is_chat_model else text, text, ParamSchema(params))
