"""Runs of a real length, written as journals and not trained. A step takes a second, and a second costs a cent."""

import time
from dataclasses import asdict

from nanochat.config import Execution, Experiment, home
from nanochat.plan import make_plan
from nanochat.store.attempt import attempt_info
from nanochat.store.journal import format_events
from nanochat.store.run import Run
from nanochat.store.storage import LocalStore

SETUP_S = 16


def val_bpb_at(step):
    return 0.47 + 3 / (1 + step / 6)


class WrittenRun:
    def __init__(self, name, steps=20, eval_every=5, ago_s=86400, first_step=0, settings=None, **record):
        self.run, self.now = Run(LocalStore(home()), name), time.time() - ago_s
        self.steps, self.eval_every, self.first_step = steps, eval_every, first_step
        experiment = Experiment(num_iterations=steps, **settings or {})
        record |= {"experiment": asdict(experiment) | {"first_step": first_step}, "plan": asdict(make_plan(experiment))}
        self.run.create(created=self.now + 4, source="text", **record)

    def attempt(self, price=36, **how):
        """As far as preparing its data."""
        billing = dict.fromkeys(("cloud", "instance_type", "zone", "market", "on_demand_per_hour", "price_source"))
        billing |= {"price_per_hour": price, "nodes": 1, "price_per_gb": 0.0, "since": self.now}
        execution = Execution(run_name=self.run.name, store=self.run.store.uri, report=False, **how)
        self.number, self.events = self.run.claim_attempt(**attempt_info(self.now, execution, billing=billing)), []
        return self.add("phase", SETUP_S, name="data")

    def train(self, to, resume=None):
        self.add("data", rows=1, rows_sha256="a" * 64, val_rows_sha256="b" * 64)
        how = {"device": "cuda", "hardware": "H100", "processes": 1, "dtype": "bfloat16", "micro_batch_rows": 1}
        self.add("runtime", compile=False, cuda_graphs=False, fp8=False, **how)
        if resume:
            self.add("resume", step=resume, folder="checkpoint", weights_sha256="c")
        for step in range(resume + 1 if resume else self.first_step, to + 1):
            if step > self.first_step:
                speed = {"seconds": 1.0, "tok_per_sec": 1.0, "mfu": None, "peak_memory_gb": None}
                self._append("step", 1, step=step, loss=3 * val_bpb_at(step), **speed)
            if step % self.eval_every == 0 or step == self.steps:
                self._append("eval", 0, step=step, val_bpb=val_bpb_at(step), tokens=1, seconds=0.0)
        return self.add("heartbeat")

    def end(self, status="finished"):
        return self.add("end", 2, status=status, reason=None)

    def add(self, kind, seconds=0, **values):
        self._append(kind, seconds, **values)
        self.run.store.write(f"{self.run.attempt_folder(self.number)}/journal-00000.jsonl", format_events(self.events))
        return self

    def _append(self, kind, seconds, /, **values):
        self.now += seconds
        self.events.append({"type": kind, "time": self.now, **values})

    def branch(self, name, step, steps):
        record = self.run.history().record
        parent = {"name": record["name"], "id": record["id"], "step": step, "checkpoint": "", "recipe": "", "texts": []}
        before = record.get("parent", {"wall_s": 0})["wall_s"] + SETUP_S + step - self.first_step
        parent |= {"cost_usd": before / 100, "wall_s": before}
        return WrittenRun(name, steps, self.eval_every, first_step=step, parent=parent)
