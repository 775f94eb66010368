"""The checks before a launch. They cost nothing, and each problem is noted so that all can be shown at once."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

from costs.estimate import Workload
from costs.prices import GPU_MEMORY_GB
from nanochat.billing.estimate import preemption_rate, workload
from nanochat.billing.spending import require_prices
from nanochat.config import AUTO, Experiment, as_flags, home, read_fields
from nanochat.data.sources import Source, find_source, is_local
from nanochat.errors import RunFailed, UserError
from nanochat.export.formats import check_can_log
from nanochat.footprint import check_fits, device_bytes
from nanochat.plan import Plan, idle_settings, make_plan
from nanochat.results.index import all_summaries
from nanochat.results.summary import Summary
from nanochat.results.tables import duration
from nanochat.spot import credentials, skypilot
from nanochat.spot.credentials import StoreKey
from nanochat.spot.machines import VCPUS, Choice, Market, aws_quota
from nanochat.spot.remote_text import bundle_for_vm, text_for_vm
from nanochat.spot.task import Machine, Task, cloud_of, gpus_of, region_of
from nanochat.store.journal import redact
from nanochat.store.locations import bucket_opener, open_store
from nanochat.store.provenance import check_same_code, other_code
from nanochat.store.records import Settings
from nanochat.store.run import Run
from nanochat.store.s3 import aws_session
from nanochat.store.source import stored_source
from nanochat.store.storage import Store
from nanochat.text.tokenizer import Tokenizer
from nanochat.tracking import notifications
from nanochat.train.branch import find_origin
from nanochat.train.job import check_cuda_graphs, check_same_experiment, derived_name
from nanochat.train.resolve import check_saved_work
from nanochat.train.settings import Point

TIME_MARGIN = 1.1
MOST_TRIALS = 4  # of the code, for a sweep's first different settings
TRIAL: Settings = {"data": "builtin", "val_data": None, "text_column": None, "encoding": None, "vocab_size": 512}
TRIAL |= {"depth": 2, "aspect_ratio": 32, "head_dim": 32, "max_seq_len": 64, "total_batch_size": 128}
TRIAL |= {"num_iterations": 2, "target_flops": AUTO, "eval_tokens": 128, "num_data_shards": 1}
TRIAL_EXECUTION = ["--device=cpu", "--cloud=none", "--tracking=0", "--report=0", "--core-metric-every=-1"]


@dataclass(frozen=True)
class Batch:
    """Runs that the workers of a sweep or a search share."""

    name: str
    id: str
    patterns: list[str]  # of the runs' names
    runs: int
    workers: int
    max_dollars: float | None
    max_dollars_per_run: float | None
    write_plan: Callable[[Store, list["Launch"], float | None, int], None]


@dataclass
class Launch:
    """One run, with all that the checks have found out about it."""

    point: Point  # as the VM should get it
    machines: list[Machine] = field(default_factory=list)  # of one cloud, cheapest first
    choices: list[Choice] = field(default_factory=list)  # those with their prices, if they have any
    before: Summary | None = None
    work: Workload | None = None  # with nothing prepared
    source: Source | None = None
    tokenizer: Tokenizer | None = None  # a branch's

    @property
    def quotes(self) -> list[dict[str, Any]]:
        return [choice.quote for choice in self.choices]


class Preflight:
    def __init__(self, task: Task, points: list[Point], may_upload: Callable[[str], bool], batch: Batch | None) -> None:
        self.task, self.batch, self._may_upload = task, batch, cache(may_upload)
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.store: Store | None = None
        self.envs: dict[str, str] = {}
        self.key = StoreKey({})  # without one, a VM in AWS has its role
        self.runs: list[Summary] = []
        self._machines, self._tried = task.machines, set[str]()
        self._run_count, self.workers = (batch.runs, batch.workers) if batch else (1, 1)
        self._quota: Callable[[str, bool], float | None] = lambda region, spot: None

        with self.noting():
            enabled = skypilot.enabled_clouds()
            anywhere = [machine | {"infra": cloud} for machine in task.machines for cloud in sorted(enabled)]
            self._machines = task.machines if all(map(cloud_of, task.machines)) else anywhere or task.machines
            self._keep(lambda each: cloud_of(each) in enabled, "SkyPilot has not enabled {}. `sky check` says how to.")
            if not skypilot.refresh_catalog():
                self.note("SkyPilot could not update its catalog, so check the date of the price.")
        with self.noting():
            notifications.Notifier()
        with self.noting():
            self._settle_store(points)

    def secrets(self, launches: list[Launch]) -> dict[str, str]:
        names = [notifications.VARIABLE]
        texts = [each.source.data for each in launches if each.source]
        if any(not is_local(text) and not text.startswith("s3://") for text in texts):
            names.append("HF_TOKEN")
        return {name: os.environ[name] for name in names if os.environ.get(name)} | self.key.secrets | self.task.secrets

    def check(self, point: Point) -> Launch:
        launch = Launch(point.changed(store=self.store.uri) if self.store else point)
        with self.noting():
            plan = make_plan(point.experiment)
            with self.noting():
                check_cuda_graphs(plan, point.execution)
            with self.noting():
                self._quote(launch)
            for gpu, count in map(gpus_of, launch.machines or self._machines):
                if gpu in GPU_MEMORY_GB and point.execution.check_fit and point.execution.device != "cpu":
                    with self.noting():
                        needs = partial(device_bytes, ranks=count)
                        check_fits(point.experiment, plan, needs, 1e9 * GPU_MEMORY_GB[gpu], f"an {gpu}")
            with self.noting():
                self._settle_text_and_name(launch)
            with self.noting():
                self._try_the_code(point.experiment)
        if point.execution.log_model:
            with self.noting():
                has_server = bool(self.task.envs.get("MLFLOW_TRACKING_URI"))
                check_can_log(replace(point.execution, tracking=point.execution.tracking and has_server))
        with self.noting():
            check = not point.execution.stored_code
            origin = find_origin(launch.point.execution, check) if point.execution.from_ else None
            launch.tokenizer = origin.tokenizer if origin else None
            if origin and not origin.parent["checkpoint"].startswith("s3://"):
                raise UserError(f"--from {point.execution.from_} is only on this machine. Give a run in the S3 store.")
        with self.noting():
            if bundle := bundle_for_vm(point.execution.eval_bundle):
                launch.point = launch.point.changed(eval_bundle=bundle)
        return launch

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (UserError, RunFailed, OSError) as error:
            if redact(str(error)) not in self.problems:
                self.problems.append(redact(str(error)))

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _keep(self, usable: Callable[[Machine], bool], why_not: str) -> None:
        """Losing some of the machines is worth a note, and losing all is a problem."""
        kept = list(filter(usable, self._machines))
        lost = ", ".join(dict.fromkeys(cloud_of(each) or "any cloud" for each in self._machines if each not in kept))
        if lost:
            (self.notes if kept else self.problems).append(why_not.replace("{}", lost, 1))
        self._machines = kept or self._machines

    def _settle_store(self, points: list[Point]) -> None:
        """The VM is told the very bucket and endpoint that have worked here."""
        location = points[0].execution.store or self.task.store
        if location != "s3" and not location.startswith("s3://"):
            raise UserError(f"--store {location} would vanish with each VM. Use s3, or s3://BUCKET/PREFIX.")
        self.store, session = open_store(location, for_writing=True), aws_session(on_ec2=False)
        self.runs, self.envs = all_summaries(self.store), credentials.endpoint_and_region(session)
        self._quota = cache(partial(aws_quota, session))
        if re.search(r"//(localhost|127\.)", endpoint := self.envs.get("AWS_ENDPOINT_URL_S3", "")):
            self.note(f"The store is at {endpoint}, which only a job on this machine can reach.")
        if credentials.KEY_ID not in self.task.secrets:
            named = [(each.experiment.data, each.experiment.val_data, each.execution.from_) for each in points]
            to_read = {at for places in named for at in places if at and at.startswith("s3://")}
            try:
                self.key = credentials.store_key(session, self.store.uri, to_read)
            except UserError as error:
                self._keep(lambda each: cloud_of(each) == "aws", f"A VM on {{}} could not reach the store. {error}")

    def _has_quota(self, machine: Machine) -> bool:
        if cloud_of(machine) != "aws":
            return True
        if (quota := self._quota(region_of(machine), bool(machine.get("use_spot")))) is None:
            self.note("Your AWS quota cannot be read, so it has not been checked.")
        return quota is None or quota >= self.task.nodes * self.workers * VCPUS.get(gpus_of(machine), 1)

    def market(self) -> Market:
        return Market(self._machines, self.task.nodes, self.runs, self._has_quota)

    def quoted(self, launch: Launch, work: Workload) -> Launch:
        """With the machines and their quotes for this work."""
        work = replace(work, runs=self._run_count, workers=self.workers)
        choices = self.market().cheapest(work, launch.point.execution)
        machines = [choice.machine for choice in choices]
        if not choices:
            machines = [each for each in self._machines if cloud_of(each) == cloud_of(self._machines[0])]
            self.note("No price or speed is known for this machine, so there is no quote.")
        return replace(launch, machines=machines, choices=choices, work=work)

    def _quote(self, launch: Launch) -> None:
        execution = launch.point.execution
        work, (rate, basis) = workload(launch.point.experiment, execution), preemption_rate(execution, self.runs)
        if execution.preemptions_per_hour is None and basis != "assumed":
            launch.point = launch.point.changed(preemptions_per_hour=round(min(rate, 60), 3))
        quoted = self.quoted(launch, work)
        launch.machines, launch.choices = quoted.machines, quoted.choices
        if self.batch:  # whose workers take any of the runs, and have no limit for an attempt
            self._machines = launch.machines
            return
        # A job fails for good at its limit, so that does not rest on a projection.
        slow = self.quoted(launch, replace(work, projected_flops_per_s=None)).quotes
        seconds = max((row["wall_s"] - row["parts_s"]["lost"] for row in slow + quoted.quotes), default=0)
        if self.task.seconds("TIME_LIMIT", "9999d") < TIME_MARGIN * seconds:
            raise UserError(
                f"The run may take {duration(seconds)}, and the task's TIME_LIMIT ends it sooner. "
                f"Raise that with --sky-args='--env TIME_LIMIT={int(1.5 * seconds / 3600) + 1}h'."
            )

    def _settle_text_and_name(self, launch: Launch) -> None:
        point, moved = launch.point, {}
        for name in ("data", "val_data"):
            with self.noting():
                if location := text_for_vm(point, name, self.store, self._may_upload):
                    moved[name] = location
        launch.point = point.changed(**moved)
        # Text in the checkout is named relative to it, and this process may be elsewhere.
        experiment = point.changed(**{name: at for name, at in moved.items() if "://" in at}).experiment
        plan = make_plan(experiment)
        source = launch.source = find_source(experiment, plan.tokens, bucket_opener(point.execution))
        launch.work = workload(experiment, point.execution, source)
        if not point.name:
            measured = asdict(point.execution) | {"machines": launch.machines} if point.execution.dry_run else None
            name = derived_name(source.settle(experiment), source.identity, measured)
            launch.point = replace(launch.point, name=name)
        launch.before = next((run for run in self.runs if run["name"] == launch.point.name), None)
        if not launch.before and (idle := idle_settings(experiment, point.execution.dry_run)):
            raise UserError(" ".join(idle.values()))
        if point.execution.stored_code and not (launch.before or point.execution.from_):
            raise UserError("--stored-code needs a run that has begun. Name one with --run-name or --from.")
        if self.store and launch.before and "-code=" not in launch.point.name:
            self._check_resume(launch, Run(self.store, launch.point.name), source.settle(experiment), plan)

    def _check_resume(self, launch: Launch, run: Run, experiment: Experiment, plan: Plan) -> None:
        history, execution = run.history(), launch.point.execution
        if not execution.mix_code and (attempt := other_code(run, history)):
            if history.finished or not stored_source(run, attempt.info["code"]["sha256"]):
                check_same_code(run, history)
            else:
                self.note(f"{run.name} goes on with the code that it stored, which is not yours.")
                plan = read_fields(Plan, asdict(plan) | history.record["plan"])
        text = history.record["source"]  # a VM's copy of the text is the VM's to check
        check_same_experiment(history.record, experiment, plan, text)
        check_saved_work(run, history)
        if (launch.choices or execution.max_dollars) and not history.finished:
            require_prices(history)

    def _try_the_code(self, experiment: Experiment) -> None:
        """The checkout's code, in a process of its own, with the user's settings at a tiny size."""
        settings = asdict(read_fields(Experiment, asdict(experiment))) | TRIAL  # less what a branch adds
        settings["ngram_rows"] = min(experiment.ngram_rows, 1024)
        tiny = {name: value for name, value in settings.items() if value is not None}
        if (key := str(tiny | {"seed": 0})) in self._tried or len(self._tried) == MOST_TRIALS:
            return
        self._tried.add(key)
        with tempfile.TemporaryDirectory() as store:
            command = [sys.executable, str(skypilot.checkout() / "entrypoints/run.py"), "train", f"--store={store}"]
            env = os.environ | {"NANOCHAT_HOME": str(home() / "trial"), notifications.VARIABLE: ""}
            done = subprocess.run(command + as_flags(tiny) + TRIAL_EXECUTION, env=env, capture_output=True, text=True)
        if done.returncode:
            ending = "\n".join(done.stderr.strip().splitlines()[-6:])
            raise UserError(f"This code cannot train a tiny model on the CPU. Mend it first:\n{ending}")
