"""What `mlflow.pyfunc.load_model` runs. A logged model holds this file, with all of ours that it imports."""

import json
from pathlib import Path
from typing import Any

import torch
from mlflow.exceptions import MlflowException
from safetensors.torch import load_file

from nanochat.chat.engine import Engine, Reply, sampling_of
from nanochat.config import Sampling
from nanochat.errors import UserError
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.seeding import seeded
from nanochat.text.tokenizer import Tokenizer

NO_SEED = -1  # a parameter's default cannot be None


class Predictor:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def predict(self, model_input: Any, params: dict[str, Any]) -> list[str]:
        """A text for each row of the table. MLflow has checked the types, and filled in the parameters."""
        rows = [row.dropna().tolist() for _, row in model_input.iterrows()]
        try:
            if model_input.columns.empty or any(len(row) != 1 for row in rows):
                wanted = "either a text, `prompt` or `messages`" if self.engine.is_chat_model else "a text"
                raise ValueError(f"Give each row {wanted}.")
            sampling = sampling_of(params | {"seed": None} if params["seed"] == NO_SEED else params)
            return ["".join(self._reply(given, sampling)) for (given,) in rows]
        except (UserError, ValueError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _reply(self, given: Any, sampling: Sampling) -> Reply:
        if not self.engine.is_chat_model:
            return self.engine.complete(given, sampling)
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
        return self.engine.chat(messages, sampling)


def _load_pyfunc(data_path: str) -> Predictor:
    folder = Path(data_path)
    about, tensors = json.loads((folder / "model.json").read_bytes()), load_file(folder / "model.safetensors")
    with seeded(about["model_seed"]):
        model = GPT(ModelConfig(**about["gpt"]))
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    model.to("cuda" if torch.cuda.is_available() else "cpu").for_inference()
    tokenizer = Tokenizer.from_json((folder / "tokenizer.json").read_bytes())
    return Predictor(Engine(about["name"], model, tokenizer, about["chat"]))
