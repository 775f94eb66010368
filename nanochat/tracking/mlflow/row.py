"""A run in MLflow. It is called a row here, to tell it from the run in the store that it shows."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from nanochat.results.series import Point
from nanochat.store.storage import fingerprint

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

NOTE_TAG, PARENT_TAG = "mlflow.note.content", "mlflow.parentRunId"
OWN_NOTE_TAG = "nanochat.note"  # a fingerprint of the description as it was logged
REPLACES_TAG = "nanochat.replaces"
MOST_TAG_CHARS = 8000
_LOGGED_AGAIN = ("nanochat.synced", "nanochat.compared", "nanochat.report", "nanochat.speedrun")  # they name the row


class Row:
    """Its attributes are as they were when it was read."""

    def __init__(self, client: "MlflowClient", run: "entities.Run") -> None:
        self.client, self.info, self.id = client, run.info, str(run.info.run_id)
        self._data, self.tags, self.params = run.data, run.data.tags, run.data.params
        self.datasets = run.inputs.dataset_inputs if run.inputs else []
        self.models = run.outputs.model_outputs if run.outputs else []

    @cached_property
    def latest(self) -> dict[str, Point]:
        """Each metric's last point."""
        return {m.key: Point(m.key, m.step, m.value, m.timestamp / 1000) for m in self._data.to_proto().metrics}

    def log(self, points: Iterable[Point] = (), params: Mapping[str, str] = {}, tags: Mapping[str, str] = {}) -> bool:
        """Passes over the tags that it has, and its parameters, which can never change. Says if anything was new."""
        from mlflow.entities import Metric, Param, RunTag

        new = (
            [Metric(point.name, point.value, int(point.time * 1000), point.step) for point in points],
            [Param(key, value) for key, value in params.items() if key not in self.params],
            [RunTag(key, value) for key, value in tags.items() if self.tags.get(key) != value],
        )
        self.client.log_batch(self.id, *new, synchronous=True)
        return any(new)

    def note_tags(self, text: str) -> dict[str, str]:
        """The tags that give it this description, unless the user has written or edited one."""
        note, text = self.tags.get(NOTE_TAG, ""), text[:MOST_TAG_CHARS]
        is_ours = self.tags.get(OWN_NOTE_TAG, fingerprint("")) == fingerprint(note)
        return {NOTE_TAG: text, OWN_NOTE_TAG: fingerprint(text)} if text and is_ours else {}

    def pointed_to_by(self, tag: str) -> list["Row"]:
        return rows_tagged(self.client, [self.info.experiment_id], tag, self.id)

    def give_way(self, other: "Row") -> None:
        """It goes to MLflow's bin, and the rows that are nested under it move to the other."""
        for child in self.pointed_to_by(PARENT_TAG):
            child.log(tags={PARENT_TAG: other.id})
        self.client.delete_run(self.id)

    def replace(self, found_by: str, started: int, without: Collection[str] = ()) -> "Row":
        """MLflow can neither take back a point nor move a start, so a row with a false one gives way to a copy.

        The copy lacks the metrics and tags in `without`. The tag `found_by` moves last, so that the next sync takes
        up a copy that was cut short.
        """
        from mlflow.artifacts import download_artifacts
        from mlflow.entities import Metric

        client, experiment = self.client, self.info.experiment_id
        if begun := self.pointed_to_by(REPLACES_TAG):
            new = begun[0]
        else:
            new = Row(client, client.create_run(experiment, started, {REPLACES_TAG: self.id}, self.info.run_name))
        left = {found_by, REPLACES_TAG, *_LOGGED_AGAIN, *without}
        points = (each for name in self.latest.keys() - left for each in client.get_metric_history(self.id, name))
        client.log_batch(new.id, [Metric(m.key, m.value, m.timestamp, m.step) for m in points], synchronous=True)
        new.log(params=self.params, tags={key: value for key, value in self.tags.items() if key not in left})
        client.log_inputs(new.id, self.datasets)
        with TemporaryDirectory() as folder:
            for each in client.list_artifacts(self.id):
                client.download_artifacts(self.id, each.path, folder)
            client.log_artifacts(new.id, folder)
        # A model keeps its id, which the registry holds. `runs:/ID/model` looks among the row's own files too.
        for model in client.search_logged_models([experiment], f"source_run_id = '{self.id}'")[:1]:
            with TemporaryDirectory() as folder:
                files = download_artifacts(model.artifact_location, dst_path=folder, tracking_uri=client.tracking_uri)
                client.log_artifacts(new.id, files, model.name)
        if self.models and not new.models:
            client.log_outputs(new.id, self.models)
        new.log(tags={found_by: self.tags[found_by]})
        self.give_way(new)
        return Row(client, client.get_run(new.id))


def rows_tagged(
    client: "MlflowClient", experiments: list[str], tag: str, value: str, in_bin: bool = False
) -> list[Row]:
    from mlflow.entities import ViewType

    among = ViewType.DELETED_ONLY if in_bin else ViewType.ACTIVE_ONLY
    return [Row(client, run) for run in client.search_runs(experiments, f"tags.`{tag}` = '{value}'", among)]
