"""`nanochat.load`. Unlike a command, it leaves torch's settings and the allocator as the notebook has them."""

from typing import cast

from nanochat.chat import notebook
from nanochat.chat.notebook import Model
from nanochat.checkpoint import Checkpoint
from nanochat.config import Execution
from nanochat.device.runtime import Runtime, choose_runtime
from nanochat.loading import engine_on, from_newest_whole, locate, model_source, stored_model
from nanochat.model.attention import sdpa
from nanochat.store.bundle import bundle
from nanochat.store.run import Run
from nanochat.store.source import own_source

__all__ = ["Model", "load"]


def load(name: str, store: str | None, stored_code: bool, mix_code: bool) -> Model:
    execution = Execution(store=store, stored_code=stored_code, mix_code=mix_code)
    runtime = choose_runtime(execution, 0)
    if not execution.stored_code:
        return Model(engine_on(runtime, name, execution))
    run, _ = locate(name, execution.store)
    return from_newest_whole(name, execution.store, lambda source: _with_stored_code(run, source, runtime))[1]


def _with_stored_code(run: Run | None, source: Checkpoint, runtime: Runtime) -> Model:
    """The run's model under today's wrappers, as a package of its own beside this one."""
    meta = source.meta()
    with bundle({**own_source(), **model_source(run, source)}, notebook.__name__).imported() as wrappers:
        model = stored_model(wrappers.__package__, source).place(runtime.device, runtime.dtype, sdpa)
        engine = wrappers.Engine(meta["run"], model.for_inference(), source.tokenizer(), meta.get("chat", False))
        return cast(Model, wrappers.Model(engine))
