"""SkyPilot, through its command line, since it lives in an environment of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import nanochat
from nanochat.errors import RunFailed, UserError
from nanochat.store.storage import fingerprint

# With AWS keys in its environment, SkyPilot gives its controller no AWS credentials at all.
_NOT_FOR_SKY = re.compile(
    "AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|ENDPOINT_URL_S3)|HF_TOKEN|NANOCHAT_(NOTIFY_URL|STORE_.*)|MLFLOW_TRACKING_.*"
)

ENDED = "ENDED"  # our word for a job whose controller has since stopped


class SkyJob(NamedTuple):
    id: int
    name: str
    status: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.status.startswith(("SUCCEEDED", "FAILED", "CANCELLED", ENDED))

    @property
    def is_waiting(self) -> bool:
        return self.status in ("PENDING", "STARTING", "RECOVERING")

    def __str__(self) -> str:
        if self.status == ENDED:
            return "Its job has ended, and its controller has stopped. `sky jobs queue --refresh` says why."
        said = f"SkyPilot's job {self.id} is {self.status}" + (f": {self.reason.rstrip('.')}." if self.reason else ".")
        if self.status == "CANCELLED":
            said += " A job is cancelled when it finds no machine within WAIT_LIMIT, or outlives JOB_LIMIT."
        if self.status not in ("RUNNING", "SUCCEEDED"):
            is_own = self.status in ("FAILED", "FAILED_SETUP")
            said += f" `sky jobs logs {'' if is_own else '--controller '}{self.id}` says more."
        return said


def checkout() -> Path:
    """What a job takes to its VM: the folder of this very code, unless that is installed from a wheel."""
    for folder in (Path(nanochat.__file__).parents[1], Path.cwd()):
        if (folder / "entrypoints/spot_run.sh").exists():
            return folder
    raise UserError("A job takes a checkout of the project to its VM. Clone it, and run this command there.")


def job_name(run_name: str) -> str:
    """SkyPilot's names allow less than ours."""
    allowed = "-".join(re.findall("[A-Za-z0-9]+(?:[._][A-Za-z0-9]+)*", run_name))
    return run_name if allowed == run_name else f"{allowed}-{fingerprint(run_name)[:4]}"


def submit(name: str, task: dict[str, Any], envs: dict[str, str], secrets: dict[str, str], flags: list[str]) -> None:
    from dotenv import set_key

    with tempfile.TemporaryDirectory() as folder:  # which only this user can read
        (task_file := Path(folder, "task.yaml")).write_text(json.dumps(task))
        (secret_file := Path(folder, "secrets")).touch(0o600)
        for key, value in secrets.items():
            set_key(secret_file, key, value)
        words = [word for key, value in envs.items() for word in ("--env", f"{key}={value}")]
        words += ["--secret-file", str(secret_file), *flags]
        done = _sky("jobs", "launch", "--yes", "--detach-run", "--name", name, str(task_file), *words, cwd=checkout())
    if done.returncode:
        raise RunFailed(f"SkyPilot did not launch {name}: {(done.stderr or done.stdout).strip()[-600:]}")


def enabled_clouds() -> set[str]:
    done = _sky("check", "--output", "json")
    try:
        workspaces = _last_json(done.stdout)
        return {cloud.lower() for clouds in workspaces.values() for cloud, can in clouds.items() if "compute" in can}
    except (ValueError, AttributeError, TypeError) as error:
        said = (done.stderr or done.stdout).strip()[-300:]
        raise UserError(f"`sky check` found no cloud that is enabled. Run it, and do as it says. {said}") from error


def refresh_catalog() -> bool:
    """SkyPilot fetches a cloud's prices again when it reads a copy that is some hours old."""
    return not _sky("gpus", "list", "H100").returncode


def jobs() -> list[SkyJob] | None:
    """Newest first; None if no controller is up. The store can say nothing of jobs that have yet to train."""
    done = _sky("jobs", "queue", "--all", "--verbose", "--output", "json")
    if done.returncode and "No in-progress managed jobs" in done.stdout + done.stderr:
        return None
    try:
        rows = _last_json(done.stdout)
        found = [
            SkyJob(row["job_id"], row["job_name"], row["status"], row.get("failure_reason") or row.get("details") or "")
            for row in rows
        ]
    except (ValueError, KeyError) as error:
        raise RunFailed(f"`sky jobs queue` failed: {done.stderr.strip()[-300:]}") from error
    return sorted(found, reverse=True)


def cancel(job: SkyJob) -> None:
    if (done := _sky("jobs", "cancel", "--yes", str(job.id))).returncode:
        raise RunFailed(f"`sky jobs cancel {job.id}` failed: {done.stderr.strip()[-300:]}")


def program() -> str | None:
    return shutil.which("sky") or shutil.which("sky", path=Path(sys.executable).parent)


def _last_json(output: str) -> Any:
    """SkyPilot may print its progress first."""
    starts = [found.start() for found in re.finditer(r"(?m)^[\[{]", output)]
    return json.JSONDecoder().raw_decode(output, max(starts))[0]


def _sky(*words: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    if not (sky := program()):
        raise UserError("SkyPilot's `sky` command is not on PATH. `make sky` installs it.")
    env = {name: value for name, value in os.environ.items() if not _NOT_FOR_SKY.fullmatch(name)}
    return subprocess.run([sky, *words], capture_output=True, text=True, cwd=cwd, env=env, stdin=subprocess.DEVNULL)
