import json
import os
import sys
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pytest
from dotenv import dotenv_values

from corpora import write
from helpers import QuietHandler, serving
from hub_server import hub_server
from nanochat.spot.preflight import Preflight

SKY = """
import json, os, pathlib, sys
folder, words = pathlib.Path(__file__).parent, sys.argv[1:]
calls, state = [json.loads(line) for line in (folder / "calls").open()], json.loads((folder / "state").read_text())
def after(flag): return [value for word, value in zip(words, words[1:]) if word == flag]
if words[0] == "check":
    print("Checking...")
    print(json.dumps({"default": {cloud: ["compute"] for cloud in os.environ["TEST_CLOUDS"].split()}}, indent=1))
elif words[1] == "queue":
    if state["status"] == "asleep":
        sys.exit("No in-progress managed jobs.")
    print(json.dumps([{"job_id": n, "job_name": call["name"]} | state for n, call in enumerate(calls, 1)], indent=1))
elif words[1] == "cancel":
    (folder / "state").write_text(json.dumps({"status": "CANCELLED"}))
elif words[1] == "launch":
    if state["status"] == "no controller":
        sys.exit("Failed to provision the controller")
    call = {"name": after("--name")[0], "words": words, "envs": dict(each.split("=", 1) for each in after("--env"))}
    call |= {"task": json.load(open(words[6])), "secret_file": open(after("--secret-file")[0]).read()}
    print(json.dumps(call | {"environment": dict(os.environ)}), file=(folder / "calls").open("a"))
"""


@pytest.fixture
def sky(cli, s3, corpus, tmp_path, monkeypatch):
    """An account whose `sky` command records what it is asked."""
    program = write(tmp_path / "bin/sky", f"#!{sys.executable} -IS\n{SKY}".encode())
    Path(program).chmod(0o755)
    (calls := tmp_path / "bin/calls").touch()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TEST_CLOUDS", "AWS GCP Nebius")
    account = SimpleNamespace(quota=16, forget_jobs=lambda: calls.write_text(""), trial=Preflight._try_the_code)
    monkeypatch.setattr(Preflight, "_try_the_code", lambda *_: None)
    account.says = lambda status, **more: (tmp_path / "bin/state").write_text(json.dumps({"status": status} | more))
    account.says("PENDING")
    account.calls = lambda: [
        call | {"secrets": dotenv_values(stream=StringIO(call["secret_file"]))}
        for call in map(json.loads, calls.read_text().splitlines())
    ]
    account.launch = lambda *words: cli("launch", "--json", "--store", cli.settings["store"], *words)

    class Quotas(QuietHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            body = json.dumps({"Quota": {"Value": account.quota}}).encode()
            self.reply(200 if account.quota is not None else 403, body)

    with serving(Quotas) as url, hub_server(corpus, monkeypatch) as account.hub:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SERVICE_QUOTAS", url)
        yield account
