"""The commands and links that users read are real."""

import re
import shlex

import pytest
import yaml

from helpers import ROOT
from nanochat.cli.flags import read_settings
from nanochat.cli.main import COMMANDS, build_parser
from nanochat.errors import UserError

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
        if arguments.command in ("train", "plan", "prepare", "doctor", "bench", "estimate"):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
