"""A result belongs to the code that made it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch.nn.functional as F

import nanochat
from chats import tuning
from checkouts import forget_the_source, in_checkout
from helpers import flags, sigterm_after
from nanochat.cli.main import main
from nanochat.cli.runs import _row
from nanochat.config import Sampling
from nanochat.device.processes import _own_command
from nanochat.errors import UserError
from nanochat.model import gpt
from nanochat.results.summary import summarize
from nanochat.store import provenance, source
from nanochat.store.bundle import bundle
from nanochat.store.history import AttemptLog
from nanochat.store.requests import JOB_VARIABLE
from nanochat.store.source import own_source, training_source_sha256
from nanochat.store.storage import locked
from nanochat.text import conversation
from nanochat.train.settings import merge_settings

LOOP, GPT = "nanochat/train/trainer.py", "nanochat/model/gpt.py"
MUON = "nanochat/optim.py", "NORMUON_BETA = 0.9", "NORMUON_BETA = 0.5"


def gelu(mlp, h):
    return mlp.down(F.gelu(mlp.up(h)))


@pytest.mark.parametrize(
    ("name", "importer", "line"),
    [
        ("nanochat/model/kernels/chunked_loss.py", LOOP, ""),
        ("nanochat/model/kernels/brand_new.py", "nanochat/model/kernels/choice.py", "FUSIONS['brand_new'] = ()"),
        ("nanochat/config.py", LOOP, ""),
        ("nanochat/checkpoint.py", LOOP, ""),
        ("nanochat/train/branch.py", LOOP, ""),
        ("nanochat/evals/bpb.py", LOOP, ""),
        ("nanochat/store/mine.py", LOOP, "from nanochat.store import (\n    clock,  # (and)\n    mine as m,\n)"),
        ("nanochat/results/mine.py", "nanochat/train/trainer.py", "from ..results.mine import RATE"),
        ("nanochat/cli/größe.py", GPT, "if True: import os, nanochat.cli.größe"),
        ("nanochat/model/mine.py", GPT, "importlib.import_module('.' + 'mi' + 'ne', __package__)"),
        ("nanochat/model/gains.json", GPT, "GAINS = Path(__file__).with_name('gains.json')"),
        ("my_layers.py", GPT, "import my_layers"),
        ("nanochat/model/gpt.json", GPT, "Path(__file__).with_suffix('.json')"),
        ("nanochat/model/tables/a", GPT, "Path(__file__).parent.rglob(PATTERN)"),
        ("hparams.json", GPT, "Path(__file__).parents[2] / 'hparams.json'"),
        ("hparams.json", LOOP, "open('./hparams.json')"),
        ("rates_d12.json", LOOP, "open(f'rates_d{config.depth}.json')"),
        ("configs/mine.yaml", "nanochat/data/packing.py", "Path(__file__).parents[2] / 'configs' / NAME"),
    ],
)
def test_whatever_training_reaches_counts(name, importer, line):
    files = {name: b""} | own_source() | {importer: own_source()[importer] + line.encode()}
    assert training_source_sha256(files) != training_source_sha256(files | {name: files[name] + b"\nRATE = 2"})


def test_an_operation_on_a_tensor_named_log_is_not_taken_for_logging():
    edited = own_source() | {GPT: own_source()[GPT] + b"\nlog.mul_(2)"}
    assert training_source_sha256(edited) != training_source_sha256(own_source())


def test_the_views_do_not_count():
    """If this fails, training has a new import. Name it in source.py, provided that it cannot change the weights."""
    views = tuple(f"nanochat/{name}/" for name in ("cli", "tracking", "results", "chat", "export", "billing"))
    views += ("nanochat/cloud.py",)
    names = [name for name in own_source() if name.startswith(views) and not name.endswith("__init__.py")]
    edited = own_source() | dict.fromkeys(names, b"RATE = 2")
    assert training_source_sha256(edited) == training_source_sha256(own_source())


@pytest.mark.parametrize("has_git", [True, False])
def test_only_tracked_files_and_imported_modules_are_stored(checkout, has_git):
    tracked = set(own_source())
    strays = ["nanochat/secrets.py", "nanochat/chat/page.env", "nanochat/clé.py", "nanochat/cli/my_token.py"]
    strays += ["nanochat/model/kernels/secrets.py", "nanochat/model/kernels/keys.txt", "tokenizer.json", "mlflow.db"]
    for name in [*strays, "nanochat/model/mine.py", "my_layers.py"]:
        (checkout / name).write_text("KEY = 'hunter2'")
    (checkout / ".gitignore").write_text("clé.py\n")
    (checkout / "corpus.txt").write_text("Private.")
    checkout.edit("nanochat/config.py", "def comma_list", "MY_DATA = 'corpus.txt'\ndef comma_list")
    checkout.edit(GPT, "import math\n", "import math, my_layers\nfrom . import mine\n# import nanochat.secrets\n")
    if not has_git:  # as on a VM
        shutil.rmtree(checkout / ".git")
    assert set(own_source()) == tracked | {"nanochat/model/mine.py", "my_layers.py"}


def test_data_files_are_stored_and_one_that_may_be_a_secret_must_be_tracked_or_moved(cli, checkout):
    for name in ("nanochat/model/gpt.json", "hparams.json", "nanochat/model/table.bin", "nanochat/model/.env"):
        (checkout / name).write_text("1")
    reads = "def unused():\n    Path(__file__).with_suffix('.json'), open('hparams.json')\n"
    checkout.edit(GPT, "class GPT(", f"{reads}class GPT(")
    assert cli.train().refused("nanochat/model/table.bin", "git add") and not cli.history()
    subprocess.run(["git", "add", "nanochat/model/table.bin"], cwd=checkout, check=True)
    forget_the_source()
    files, identity = own_source(), provenance.training_sha256()
    assert {"nanochat/model/gpt.json", "hparams.json", "nanochat/model/table.bin"} <= files.keys()
    assert "nanochat/model/.env" not in files
    with pytest.raises(UserError, match="cannot go with it"):
        bundle(files, gpt.__name__)
    shutil.rmtree(checkout / ".git")  # as on a VM
    forget_the_source()
    assert provenance.training_sha256() == identity


def test_stored_code_is_not_left_to_read_todays_file_from_the_working_folder(cli, checkout, monkeypatch):
    (checkout / "hparams.json").write_text("1")
    checkout.edit(LOOP, "class Trainer", "def unused():\n    open('hparams.json')\nclass Trainer")
    with sigterm_after(1):
        cli.train()
    checkout.edit("hparams.json", "1", "2")
    monkeypatch.chdir(checkout)
    assert cli.train().refused("hparams.json", "working folder")


def test_after_an_edit_old_results_are_not_passed_off_as_new(cli, checkout):
    sweep = "sweep", "--name", "lr", "--seeds", "0", "--yes", *flags(cli.settings | {"run_name": None})
    cli.train(run_name="lr-seed=0")
    assert cli(*sweep).code == 0
    checkout.edit(*MUON)
    assert cli(*sweep).refused("other code", "--name", "nanochat compare 'lr-*'", "--stored-code")
    assert cli.train(run_name="lr-seed=0").refused("other code", "--run-name")
    assert cli.train(run_name="new", stored_code=1).refused("--stored-code")


def test_a_resume_with_other_code_is_recorded_when_asked_for(cli, interrupted, checkout, home):
    checkout.edit(*MUON)
    shutil.rmtree(home / "runs/tiny/source")
    assert cli.train().refused("other code", "--mix-code") and not cli.show()["mixed_code"]
    assert cli.train(mix_code=1).json["mixed_code"] and "mixture" in cli("show", "tiny").out


def test_a_run_with_no_weights_takes_the_mended_code(cli, checkout, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nanochat.train.trainer.train_step", lambda *arguments: 1 / 0)
        assert cli.train().code == 1
    checkout.edit(*MUON)
    assert not cli.train().json["mixed_code"]


def test_weights_go_through_other_mathematics_only_when_asked(cli, monkeypatch):
    cli.settings |= {"matrix_lr": 0.5}
    cli.train()
    before = nanochat.load("tiny")
    expected = before.score("the rain"), before.generate("a", max_tokens=5, temperature=0)
    monkeypatch.setattr(gpt.MLP, "forward", gelu)
    chat = "chat", "--json", "--model", "tiny", "--prompt", "a", "--max-tokens", 1
    branch = "train", "--json", *flags(cli.settings | {"run_name": "branch", "from": "tiny", "num_iterations": 7})
    scoring = "eval", "--json", "--model", "tiny", "--what", "bpb", "--tracking", 0
    for command in (chat, branch, tuning(), scoring):
        assert cli(*command).refused("--stored-code", "--mix-code")
    with pytest.raises(UserError, match="stored_code=True"):
        nanochat.load("tiny")
    assert cli("serve", "--model", "tiny", "--port", 0).refused("--stored-code", "--mix-code")
    assert len(cli("runs", "--json").json["runs"]) == 1

    assert cli("export", "out", "--model", "tiny", "--stored-code").code == 0
    stored = nanochat.load("tiny", stored_code=True)
    assert (stored.score("the rain"), stored.generate("a", max_tokens=5, temperature=0)) == expected
    mixed = nanochat.load("tiny", mix_code=True)
    assert mixed.score("the rain") != expected[0] and "tiny-code-" in repr(mixed)
    assert cli(*chat, "--mix-code").json["model"].startswith("tiny-code-")
    assert not cli(*scoring, "--mix-code").json["code_matches"] and not cli.history().evaluations
    assert cli(*branch, "--mix-code").json["mixed_code"] and cli(*tuning(), "--mix-code").json["mixed_code"]


def test_a_refusal_changes_no_status(cli, interrupted, monkeypatch):
    monkeypatch.setattr(gpt.MLP, "forward", gelu)
    assert cli.train().refused("mathematics have changed") and cli.show()["status"] == "interrupted"
    assert cli.train(mix_code=1).code == 0


def test_a_score_stands_with_its_step_and_its_examples(cli, finished):
    history = cli.history()

    def scored(kind, step, examples):
        task = {"accuracy": examples / 1000, "baseline": 0, "examples": examples}
        core = {"key": f"{step}-{examples}", "core": 0.5, "max_per_task": examples, "tasks": {"a": task}}
        event = {"type": kind, "time": len(history.evaluations), "step": step, "chat_tasks": {"a": task}, **core}
        history.evaluations.append(AttemptLog(1, history.attempts[0].info, [event]))
        return summarize(history)

    assert scored("chat", 6, 100)["chat_tasks"] == scored("chat", 5, 200)["chat_tasks"]
    assert scored("chat", 6, 10)["chat_tasks"]["a"]["examples"] == 100
    early = scored("core", 5, 16)
    assert early["core"] is None and early["core_result"]["step"] == 5
    assert "0.5000 (step 5) (partial)" in _row(early)
    assert scored("core", 6, 16)["core"] == 0.5


@pytest.mark.parametrize("layout", ["upstream", "hf"])
def test_an_export_holds_no_local_path_and_has_its_folder_to_itself(cli, finished, corpus, layout):
    Path("out").mkdir()
    with locked(Path("out")):  # as the other export does
        assert cli("export", "out", "--model", "tiny", "--format", layout).refused("Another export")
    if layout == "upstream":
        assert cli("export", "out", "--model", "tiny").code == 0
        assert not any(str(corpus.parent).encode() in path.read_bytes() for path in Path("out").rglob("*.*"))


def test_a_preset_at_another_size_has_that_sizes_horizon(cli):
    def plan(*words):
        return cli("plan", "--json", *words).json

    own = plan("--depth", 20)["num_iterations"]
    assert plan("--preset", "h100_d12", "--depth", 20)["num_iterations"] == own
    assert plan("--preset", "h100_d12_fast", "--depth", 20)["num_iterations"] == pytest.approx(0.7 * own, rel=0.02)
    assert plan("--preset", "h100_d12", "--depth", 20, "--num-iterations", 9)["num_iterations"] == 9
    assert [merge_settings("h100_d12", {"depth": depth})[0].num_data_shards for depth in (12, 20)] == [28, -1]


@pytest.mark.slow
def test_a_resume_goes_on_with_its_stored_code_and_the_flag_brings_it_to_other_commands(cli, checkout):
    unbroken = cli.train(run_name="unbroken").json
    with sigterm_after(3):
        cli.train()
    branch = "train", "--json", *flags(cli.settings | {"from": "tiny", "num_iterations": 8, "run_name": None})
    checkout.edit(*MUON)
    checkout.edit(GPT, "F.relu(self.up(h)).square()", "F.gelu(self.up(h))")
    resumed, said = in_checkout(checkout, "train", "--json", *flags(cli.settings))
    assert resumed["weights_sha256"] == unbroken["weights_sha256"] and not resumed["mixed_code"]
    assert "stored" in said and resumed["attempts"][1]["code"] == resumed["attempts"][0]["code"]

    scoring = "eval", "--json", "--stored-code", "--model=tiny", "--what=bpb", "--dtype=float32", "--tracking=0"
    assert in_checkout(checkout, *scoring)[0]["val_bpb"] == pytest.approx(unbroken["val_bpb"], abs=1e-6)
    for command in (branch, tuning()):
        made = in_checkout(checkout, *command, "--stored_code", "1")[0]
        assert made["attempts"][0]["code"] == unbroken["attempts"][0]["code"] and not made["mixed_code"]


def test_an_edit_during_a_sweep_does_not_reach_its_later_runs(checkout):
    started_with = own_source()
    (checkout / GPT).write_text("edited meanwhile")
    folder = _own_command([])[1]["PYTHONPATH"].split(":")[0]
    assert Path(folder) != source.ROOT and Path(folder, GPT).read_bytes() == started_with[GPT]


def test_an_edit_is_noticed_however_little_the_weights_feel_it(cli, monkeypatch):
    cli.train(matrix_lr=0)  # each MLP still gives zero
    monkeypatch.setattr(gpt.MLP, "forward", gelu)
    assert cli(*tuning()).refused("--stored-code", "--mix-code")


def test_an_edit_that_shows_only_late_in_a_row_is_noticed(cli, monkeypatch):
    cli.train(max_seq_len=128, device_batch_size=1, num_iterations=1)
    real = gpt.rotary_angles
    monkeypatch.setattr(gpt, "rotary_angles", lambda positions, *rest: real(positions.clamp_max(100), *rest))
    assert cli("chat", "--model", "tiny", "--prompt", "a").refused("--stored-code", "--mix-code")
    assert cli("export", "out", "--model", "tiny", "--format", "hf").refused("--stored-code")


def test_a_model_that_cannot_be_probed_is_known_by_all_of_its_source(cli, checkout, monkeypatch):
    monkeypatch.setattr("nanochat.model.probe.probe", lambda *arguments: 1 / 0)
    cli.train(num_iterations=1)
    chat = "chat", "--model", "tiny", "--prompt", "a", "--max-tokens", 1
    checkout.edit(GPT, "import math\n", "import math  # a comment\n")
    assert cli(*chat).code == 0
    checkout.edit("nanochat/model/attention.py", "distance <= window", "distance < window")
    assert cli(*chat).refused("may have changed", "--stored-code", "--mix-code")


def with_a_greeting(checkout, monkeypatch):
    """Edits the chat template, on disk and in this process."""
    checkout.edit(
        "nanochat/text/conversation.py", '("<|user_start|>",), content,', '("<|user_start|>",), "Hi " + content,'
    )
    exec((checkout / "nanochat/text/conversation.py").read_text(), edited := {})
    monkeypatch.setattr(conversation, "render", edited["render"])


@pytest.mark.slow
def test_chat_weights_keep_the_template_that_they_were_trained_with(cli, checkout, monkeypatch):
    def prompt(model):
        return model._engine.chat([{"role": "user", "content": "a"}], Sampling()).prompt

    cli.train(num_iterations=1)
    cli(*tuning(run_name="chat"))
    before = prompt(nanochat.load("chat"))
    with_a_greeting(checkout, monkeypatch)
    assert cli("chat", "--model", "chat", "--prompt", "a").refused("chat template", "--stored-code", "--mix-code")
    assert cli("export", "out", "--model", "chat", "--format", "mlflow").refused("--stored-code")
    assert prompt(nanochat.load("chat", stored_code=True)) == before != prompt(nanochat.load("chat", mix_code=True))
    assert cli("export", "out", "--model", "chat", "--stored-code").code == 0

    assert cli(*tuning(run_name="edited")).code == 0 and nanochat.load("edited")  # a base model has no template
    assert cli("export", "other", "--model", "edited").refused("not upstream's")


@pytest.mark.slow
def test_an_export_has_the_runs_template_or_is_refused(cli, checkout, monkeypatch):
    cli.train(num_iterations=1)
    cli(*tuning(run_name="chat"))
    with_a_greeting(checkout, monkeypatch)
    cli(*tuning(run_name="edited"))
    assert cli("export", "hf", "--model", "edited", "--format", "hf").refused("fast_tokenizer.py")
    for layout in ("hf", "mlflow"):
        assert cli("export", layout, "--model", "chat", "--format", layout, "--stored-code").code == 0
    assert b'"Hi "' not in next(Path("mlflow").rglob("text_conversation.py")).read_bytes()


@pytest.mark.slow
def test_a_sweep_over_parents_takes_their_stored_code_if_they_share_it(cli, checkout):
    def sweep(parents):
        return ["sweep", "--vary", f"from={parents}", "--stored-code", "--num-iterations", "2"]

    cli.settings |= {"num_iterations": 1}
    cli.train(run_name="p"), cli.train(run_name="p4", seed=4)
    before = own_source()
    checkout.edit(*MUON)
    cli.train(run_name="newer")
    started = []
    assert main(sweep("p,p4"), lambda command, env: started.append(env["PYTHONPATH"]) or 0) == 0
    assert source.holds(Path(started[0].split(":")[0]), before)
    assert cli(*sweep("p,newer")).refused("different code")


@pytest.mark.slow
def test_a_relaunched_vm_goes_on_with_the_stored_code(cli, checkout, s3, home, monkeypatch):
    unbroken = cli.train(run_name="unbroken").json
    monkeypatch.setenv(JOB_VARIABLE, "the-job")
    cli.settings |= {"max_stalled_attempts": 5}
    with sigterm_after(3):
        assert cli.train().code == 75
    checkout.edit(*MUON)
    for folder in (home, checkout / ".git"):  # a new VM has neither
        shutil.rmtree(folder)
    resumed, said = in_checkout(checkout, "train", "--json", *flags(cli.settings))
    assert resumed["weights_sha256"] == unbroken["weights_sha256"] and not resumed["mixed_code"]
    assert "stored" in said and resumed["attempts"][1]["code"] == resumed["attempts"][0]["code"]
