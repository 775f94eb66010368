"""The commands and links that users read are real."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from chats import conversations
from corpora import write
from helpers import ROOT, flags
from nanochat.cli.flags import read_settings
from nanochat.cli.main import COMMANDS, build_parser
from nanochat.errors import UserError
from tasks import jsonl

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TASKS = sorted(ROOT.glob("sky/*.yaml"))
_START = r"(?:(?<![\w/.-])nanochat (?!on spot)|mlflow run\b)"


def commands_in(text, is_page):
    """In a page's code blocks and code spans, and anywhere in another file."""
    code = text.splitlines()
    if is_page:
        blocks = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        code = [line for kind, block in blocks if kind == "sh" for line in block.replace("\\\n", "").splitlines()]
        code += [line[2:] for _, block in blocks for line in block.splitlines() if line.startswith("$ ")]
        code += [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    return [found.strip() for line in code for found in re.findall(rf"{_START}[^#&|`]*", line)]


DOCUMENTED = sorted({each for path in PAGES + TASKS for each in commands_in(path.read_text(), path in PAGES)})


def parse_nanochat(words):
    parser = build_parser()
    try:
        arguments = parser.parse_args(words)
    except SystemExit as ending:  # --help
        assert ending.code == 0
    except UserError as error:
        if len(words) > 1 or "required" not in str(error):  # prose may name a command alone
            raise
    else:
        if (
            arguments.command in ("train", "plan", "prepare", "doctor", "bench", "estimate")
            and "from_" not in arguments
        ):
            read_settings(arguments)


def parse_mlflow_run(words):
    """With MLflow's own parser, and then the command that MLflow would start with ours."""
    from mlflow.cli import _user_args_to_dict, run
    from mlflow.projects._project_spec import load_project

    options = run.make_context("run", words).params
    entry_point = load_project(str(ROOT)).get_entry_point(options["entry_point"])
    command = shlex.split(entry_point.compute_command(_user_args_to_dict(options["param_list"]), None))
    assert command[:3] == ["exec", "python", "entrypoints/run.py"]
    parse_nanochat(command[3:])


def parse(command):
    program, *words = shlex.split(command)
    if program == "nanochat":
        parse_nanochat(words)
    elif len(words) > 1:
        parse_mlflow_run(words[1:])


@pytest.mark.parametrize("command", DOCUMENTED)
def test_a_documented_command_parses(command):
    parse(command)


@pytest.mark.parametrize("command", ["nanochat trian", "nanochat train --depth 0", "mlflow run . -P dept=2"])
def test_a_wrong_command_would_be_caught(command):
    (found,) = commands_in(f"Run `{command}` next.", is_page=True)
    with pytest.raises(UserError):
        parse(found)


def test_every_command_and_entry_point_is_documented_and_parses():
    text = "".join(page.read_text() for page in PAGES)
    assert all(re.search(rf"(nanochat |`){name.rstrip('_')}\b", text) for name in COMMANDS)
    for name in yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]:
        assert re.search(rf"(-e |`){name}\b", text)
        parse(f"mlflow run . -e {name}")


@pytest.mark.parametrize("task", TASKS, ids=lambda path: path.name)
def test_a_tasks_preset_and_example_settings_parse(task):
    envs, (example,) = yaml.safe_load(task.read_text())["envs"], re.findall('such as "(.*)"', task.read_text())
    parse(f"nanochat {envs.get('COMMAND', 'train')} --preset {envs['PRESET']} --market {envs['MARKET']} {example}")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_recipe_for_a_new_setting_works_and_keeps_older_runs_usable(cli):
    cli.train()
    shutil.copytree(ROOT / "nanochat", "edited/nanochat", ignore=shutil.ignore_patterns("__pycache__"))
    (diff,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    for name, sign, line, added in re.findall(r"(?m)^# ([^,]+).*\n([ -])(.*\n)((?:\+.*\n)+)", diff):
        source, kept = Path("edited", name).read_text(), line if sign == " " else ""
        assert source.count(line) == 1
        Path("edited", name).write_text(source.replace(line, kept + re.sub(r"(?m)^\+", "", added)))

    write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    tune = {"model": "tiny", "data": "chats.jsonl", "num_iterations": 1, "tracking": 0, "report": 0}
    commands = [
        ["train", *flags(cli.settings | each)] for each in ({"run_name": "new", "mlp_gain": 2}, {"run_name": "same"})
    ]
    commands.append(["sft", *flags(tune)])
    script = f"from nanochat.cli.main import main; assert not any(map(main, {commands}))"
    environment = os.environ | {"PYTHONPATH": "edited"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert cli.show("new")["experiment"]["mlp_gain"] == 2
    assert cli.show("new")["weights_sha256"] != cli.show("same")["weights_sha256"] == cli.show()["weights_sha256"]
    assert "mathematics" not in result.stderr
