"""Runs that are trained once, and copied into the home of each test that needs them."""

import shutil

import pytest

from helpers import sigterm_after


@pytest.fixture
def made_once(home, tmp_path_factory):
    def fill_home(name, make):
        kept = tmp_path_factory.getbasetemp() / f"home-{name}"
        if kept.exists():
            shutil.copytree(kept, home, dirs_exist_ok=True)
        else:
            make()
            shutil.copytree(home, kept)

    return fill_home


@pytest.fixture
def finished(cli, made_once):
    """The summary of `tiny`, trained to its end."""
    made_once("finished", lambda: cli.train().json)
    return cli.show()


@pytest.fixture
def interrupted(cli, made_once):
    """`tiny` at step 4, with a rate so high that its weights feel any edit."""
    cli.settings |= {"matrix_lr": 0.5}

    def make():
        with sigterm_after(4):
            assert cli.train().code == 75

    made_once("interrupted", make)
