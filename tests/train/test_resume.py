import os
import shutil
import signal
import subprocess
import sys
import traceback

import pytest
import torch
from safetensors.torch import load_file

from helpers import (
    ROOT,
    after_each_step,
    documents,
    flags,
    flip_a_byte,
    sigterm_after,
    write_corpus,
    write_shard,
)
from nanochat.model.gpt import Block
from nanochat.text.tokenizer import Tokenizer
from nanochat.train.callbacks import evaluations


def checkpoints(home):
    return sorted((home / "runs/tiny/checkpoints").iterdir())


def unbroken(cli, **settings):
    return cli.train(run_name="unbroken", **settings).json


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_stopping_at_each_step_in_turn_changes_nothing(cli, dtype):
    expected = unbroken(cli, dtype=dtype)
    assert expected["attempts"][0]["runtime"]["accumulation"] == 2
    for step in range(1, 7):
        with sigterm_after(step):
            assert cli.train(dtype=dtype).code == 75
        assert (cli.show()["status"], cli.show()["checkpoint_step"]) == ("interrupted", step)
    result = cli.train(dtype=dtype, sample_every=100).json
    assert (result["weights_sha256"], result["val_bpb"]) == (expected["weights_sha256"], expected["val_bpb"])
    assert [event["step"] for event in cli.history().events("eval")] == [0, 3, 6]
    assert [event["step"] for event in cli.history().events("step")] == [1, 2, 3, 4, 5, 6]
    assert len(result["samples"]) == 5


@pytest.mark.slow
def test_three_epochs_of_a_tiny_corpus_resumed_at_each_boundary(cli, tmp_path):
    cli.settings |= {"data": write_corpus(tmp_path / "small", 24), "num_iterations": 18, "vocab_size": 280}
    expected = unbroken(cli)
    assert expected["data"]["epochs"] >= 3
    for step in range(1, 18):
        with sigterm_after(step):
            assert cli.train().code == 75
    assert cli.train().json["weights_sha256"] == expected["weights_sha256"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_real_signal_then_resume_gives_the_same_weights(cli, number):
    process = cli.spawn_train(hold_at=3, save_every=2)
    process.send_signal(number)
    process.send_signal(signal.SIGTERM)  # launchers repeat themselves
    assert process.exits_with(-signal.SIGKILL if number == signal.SIGKILL else 75)
    assert cli.show()["status"] == "interrupted"
    result = cli.train().json
    assert result["attempts"][1]["from_step"] == (2 if number == signal.SIGKILL else 3)
    assert result["weights_sha256"] == unbroken(cli)["weights_sha256"]


def test_a_closed_output_does_not_prevent_the_save(cli):
    command = [sys.executable, ROOT / "entrypoints/run.py", "train", *flags(cli.settings)]
    process = cli.spawn(*command, hold_at=2, stdout=subprocess.PIPE)
    process.stdout.close()
    process.terminate()
    assert process.exits_with(75)
    assert cli.show()["checkpoint_step"] == cli.show()["step"] == 2


def test_runs_in_this_process_and_in_its_children_can_be_compared_bit_for_bit(cli):
    cli.settings |= {"aspect_ratio": 160, "total_batch_size": 64}  # wide enough for threads to share a sum
    assert cli.spawn_train().exits_with(0)
    assert cli.train(run_name="here").json["weights_sha256"] == cli.show()["weights_sha256"]


@pytest.mark.slow
def test_a_compiled_run_on_two_threads_resumes_exactly(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    cli.settings |= {"num_iterations": 200, "save_every": 10, "eval_every": -1, "compile": 1, "dtype": "bfloat16"}
    cli.settings |= {"device_batch_size": 32, "total_batch_size": 2048}
    process = cli.spawn_train()
    process.wait_for_output("checkpoint saved")
    process.terminate()
    assert (
        process.exits_with(75) and cli.spawn_train().exits_with(0) and cli.spawn_train(run_name="whole").exits_with(0)
    )
    assert cli.show()["weights_sha256"] == cli.show("whole")["weights_sha256"]


@pytest.mark.slow
def test_ctrl_c_while_compiling_is_an_interruption(cli, home):
    process = cli.spawn_train(compile=1)
    process.wait_until(lambda: list(home.glob("compiled/*/*/*.cpp")), "the compiler")
    os.killpg(process.pid, signal.SIGINT)
    assert process.exits_with(75) and cli.show()["status"] == "interrupted"


def test_the_seed_sets_the_weights_and_the_device_batch_does_not(cli, home):
    results = [unbroken(cli), cli.train(device_batch_size=3).json, cli.train(run_name="other", seed=1).json]
    first, split, other = (load_file(home / result["checkpoint"] / "model.safetensors") for result in results)
    torch.testing.assert_close(first["head.weight"], split["head.weight"], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(first["head.weight"], other["head.weight"], atol=1e-3)


def test_a_finished_run_is_not_trained_again(cli):
    first, second = cli.train(), cli.train()
    assert "already finished" in second.err
    assert second.json == first.json


def test_the_default_name_follows_the_experiment_alone(cli):
    names = [cli.train(run_name=None, **each).json["name"] for each in ({}, {"device_batch_size": 1}, {"seed": 1})]
    assert names[0] == names[1] != names[2]


def test_other_settings_under_the_same_name_are_refused_by_field(cli):
    with sigterm_after(2):
        cli.train()
    assert cli.train(seed=3, matrix_lr=0.5).refused("seed (was 0, now 3)", "matrix_lr")
    assert len(cli.train(device_batch_size=1, eval_every=2, dtype="bfloat16").json["attempts"]) == 2


def test_moved_data_resumes_and_changed_data_does_not(cli, corpus, tmp_path):
    with sigterm_after(2):
        cli.train()
    moved = shutil.copytree(corpus, tmp_path / "moved")
    with sigterm_after(3):
        assert cli.train(data=moved).code == 75
    write_shard(moved / "shard_00000.parquet", documents(4000, 9))
    assert cli.train(data=moved).refused("data")


def test_another_tokenizer_of_the_same_size_is_refused(cli, home):
    with sigterm_after(2):
        cli.train()
    other = Tokenizer.train([text.upper() for text in documents(500, 3)], 320)
    (entry,) = (home / "tokenizers").iterdir()
    (entry / "tokenizer.json").write_bytes(other.to_json())
    (entry / "manifest.json").write_text(f'{{"format": 1, "sha256": "{other.sha256}"}}')
    assert cli.train().refused("tokenizer_sha256")
    shutil.rmtree(entry)
    (checkpoints(home)[0] / "tokenizer.json").write_bytes(other.to_json())
    assert cli.train().refused("tokenizer.json")


def test_saves_by_the_clock_keep_the_last_two(cli, home):
    cli.train(save_minutes=1e-9, num_iterations=60)
    assert len(list(cli.history().events("checkpoint"))) > 2
    assert len(checkpoints(home)) == 2 and checkpoints(home)[-1].name.endswith("60")


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "meta.json", "manifest.json"])
def test_resume_falls_back_past_a_damaged_checkpoint(cli, home, name):
    with sigterm_after(4):
        cli.train(save_every=2)
    path = checkpoints(home)[-1] / name
    path.write_text("{") if name == "manifest.json" else flip_a_byte(path)
    result = cli.train()
    assert "damaged checkpoint" in result.err
    assert result.json["attempts"][1]["from_step"] == 2
    assert result.json["weights_sha256"] == unbroken(cli)["weights_sha256"]
    assert [path.name[-1] for path in checkpoints(home)] == (["2", "4", "6"] if name == "manifest.json" else ["2", "6"])


@pytest.mark.parametrize("step", [3, 6])
def test_a_crash_in_an_evaluation_loses_nothing(cli, monkeypatch, step):
    expected = unbroken(cli)
    with (
        monkeypatch.context() as patch,
        after_each_step(lambda state: state.step == step and patch.setattr(evaluations, "bits_per_byte", None)),
    ):
        assert cli.train().code == 1
    assert (cli.show()["status"], cli.show()["checkpoint_step"]) == ("failed", step)
    result = cli.train().json
    assert (result["val_bpb"], result["attempts"][1]["from_step"]) == (expected["val_bpb"], step)


@pytest.mark.parametrize("step", [3, 4])  # between saves, and just before one
def test_divergence_fails_the_run_and_keeps_the_last_good_checkpoint(cli, home, step):
    with after_each_step(lambda state: state.step == step and state.model.head.weight.data.fill_(torch.nan)):
        result = cli.train(save_every=2, eval_every=-1)
    assert result.code == 1 and "not finite" in result.err and "Traceback" not in result.err
    assert cli.show()["status"] == "failed"
    assert [path.name[-1] for path in checkpoints(home)] == ["2"]


def test_a_new_parameter_is_saved_with_no_other_change_and_old_checkpoints_are_refused(cli, home, monkeypatch):
    with sigterm_after(2):
        cli.train()
    plain_init = Block.__init__

    def edited_init(self, *arguments):
        plain_init(self, *arguments)
        self.extra = torch.nn.Parameter(torch.ones(8, 8))

    monkeypatch.setattr(Block, "__init__", edited_init)
    assert cli.train().refused("model's code has changed")
    saved = home / cli.train(run_name="edited").json["checkpoint"]
    assert "blocks.1.extra.momentum" in load_file(saved / "optimizer.safetensors")


def test_a_reader_passes_at_most_six_frames_between_the_command_and_the_step(cli):
    stacks = []
    with after_each_step(lambda state: stacks.append([frame.filename for frame in traceback.extract_stack()])):
        cli.train(num_iterations=1)
    command = next(index for index, name in enumerate(stacks[0]) if name.endswith("cli/train.py"))
    assert 0 < len(stacks[0][command + 1 : -2]) <= 6  # the last two are the test's own
