"""MLflow can neither take back a point nor move a start. A row that has a false one gives way to a new row."""

from collections.abc import Collection
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from nanochat.tracking.mlflow.fields import PARENT_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun

REPLACES_TAG = "nanochat.replaces"
_LOGGED_AGAIN = ("nanochat.synced", "nanochat.compared", "nanochat.report", "nanochat.speedrun")  # they name the row


def replace_row(
    client: "MlflowClient", old: "MlflowRun", found_by: str, started: int, without: Collection[str] = ()
) -> "MlflowRun":
    """The new row has all that the old had, but for the metrics and tags in `without`.

    The tag `found_by` moves last, so the next sync takes up a copy that was cut short.
    """
    from mlflow.artifacts import download_artifacts
    from mlflow.entities import Metric, Param, RunTag

    old_id, experiment = old.info.run_id, old.info.experiment_id
    begun = client.search_runs([experiment], f"tags.`{REPLACES_TAG}` = '{old_id}'")
    new = begun[0] if begun else client.create_run(experiment, started, {REPLACES_TAG: old_id}, old.info.run_name)
    new_id, left = new.info.run_id, {found_by, REPLACES_TAG, *_LOGGED_AGAIN, *without}
    histories = (client.get_metric_history(old_id, name) for name in old.data.metrics.keys() - left)
    client.log_batch(
        new_id,
        [Metric(each.key, each.value, each.timestamp, each.step) for history in histories for each in history],
        [Param(*each) for each in old.data.params.items()],
        [RunTag(key, value) for key, value in old.data.tags.items() if key not in left],
        synchronous=True,
    )
    client.log_inputs(new_id, old.inputs.dataset_inputs if old.inputs else [])
    with TemporaryDirectory() as folder:
        for each in client.list_artifacts(old_id):
            client.download_artifacts(old_id, each.path, folder)
        client.log_artifacts(new_id, folder)
    # A model keeps its id, which the registry holds. `runs:/ID/model` looks among the row's own files too.
    for model in client.search_logged_models([experiment], f"source_run_id = '{old_id}'")[:1]:
        with TemporaryDirectory() as folder:
            files = download_artifacts(model.artifact_location, dst_path=folder, tracking_uri=client.tracking_uri)
            client.log_artifacts(new_id, files, model.name)
    if old.outputs and old.outputs.model_outputs and not (new.outputs and new.outputs.model_outputs):
        client.log_outputs(new_id, old.outputs.model_outputs)
    client.set_tag(new_id, found_by, old.data.tags[found_by])
    give_way(client, old, new_id)
    return client.get_run(new_id)


def give_way(client: "MlflowClient", old: "MlflowRun", new_id: str) -> None:
    """The row goes to MLflow's bin, and those nested under it move to the other."""
    for child in client.search_runs([old.info.experiment_id], f"tags.`{PARENT_TAG}` = '{old.info.run_id}'"):
        client.set_tag(child.info.run_id, PARENT_TAG, new_id)
    client.delete_run(old.info.run_id)
