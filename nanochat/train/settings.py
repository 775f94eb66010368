"""A run's settings: the user's flags, over those of the run that it starts from, over the preset's."""

from dataclasses import dataclass, replace

from nanochat.config import AUTO, HORIZON, Execution, Experiment, as_flags, first_step, read_fields
from nanochat.errors import UserError
from nanochat.presets import DRY_RUN_STEPS, PRESETS
from nanochat.store.records import Settings

SIZES = {"depth", "aspect_ratio", "head_dim", "vocab_size", "total_batch_size"}


def merge_settings(preset_name: str | None, given: Settings) -> tuple[Experiment, Execution]:
    if preset_name not in (None, *PRESETS):  # a task's
        raise UserError(f"{preset_name} is not a preset of `train`. Start that task with `sky jobs launch`.")
    return over_preset(PRESETS.get(preset_name or "", {}), given)


def over_preset(preset: Settings, given: Settings) -> tuple[Experiment, Execution]:
    if "num_iterations" not in given and given.keys() & HORIZON:  # the user's horizon replaces any other
        given = {"num_iterations": AUTO, "target_flops": AUTO} | given
    experiment: Experiment
    if given.get("from_"):
        from nanochat.train.branch import inherit

        experiment, execution = inherit(given, read_fields(Execution, preset | given))
    else:
        experiment, execution = (read_fields(kind, preset | given) for kind in (Experiment, Execution))
    if preset.get("dry_run") and not given.get("from_"):  # then its steps are the dry run's own
        if execution.dry_run and experiment.num_iterations == AUTO:
            experiment = replace(experiment, num_iterations=preset["num_iterations"])
        return experiment, execution
    if "num_iterations" in preset and given.keys() & SIZES and not given.get("from_"):
        experiment = _resized(experiment, read_fields(Experiment, preset), given)
    if execution.dry_run:
        from nanochat.plan import make_plan

        full, most = make_plan(experiment).num_iterations, first_step(experiment) + DRY_RUN_STEPS
        if execution.project_steps == AUTO:
            execution = replace(execution, project_steps=full - first_step(experiment))
        if given.get("num_iterations", AUTO) == AUTO:
            experiment = replace(experiment, num_iterations=min(full, most))
    return experiment, execution


def _resized(experiment: Experiment, preset: Experiment, given: Settings) -> Experiment:
    """A preset's steps and shards are for its own size. Another size gets the same share of its own horizon."""
    from nanochat.plan import make_plan

    if not given.keys() & HORIZON:
        own, usual = (make_plan(replace(each, num_iterations=AUTO)).num_iterations for each in (experiment, preset))
        experiment = replace(experiment, num_iterations=max(round(own * preset.num_iterations / usual), 1))
    if "num_data_shards" not in given and make_plan(experiment).tokens > make_plan(preset).tokens:
        experiment = replace(experiment, num_data_shards=AUTO)
    return experiment


@dataclass(frozen=True)
class Point:
    """One run that a sweep or a launch is to train."""

    name: str  # empty until it is derived
    flags: list[str]  # for `train`
    experiment: Experiment
    execution: Execution

    def changed(self, **settings: object) -> "Point":
        own: list[Settings] = [
            {name: value for name, value in settings.items() if hasattr(each, name)}
            for each in (self.experiment, self.execution)
        ]
        flags = self.flags + as_flags(settings)  # of a flag given twice, the last counts
        return Point(self.name, flags, replace(self.experiment, **own[0]), replace(self.execution, **own[1]))
