"""The examples and documentation snippets of the released commit run unchanged. They are read from git."""

import subprocess

import pytest

from tests.support import programs

RELEASED_COMMIT = "a368c13"


@pytest.fixture(scope="module")
def released_tree(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    command = ["git", "archive", RELEASED_COMMIT, "README.md", "docs", "examples"]
    archive = subprocess.check_output(command, cwd=programs.REPOSITORY_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return directory


@pytest.mark.parametrize(("command", "expected"), programs.EXAMPLE_RUNS)
def test_released_example_runs(released_tree, command, expected, tmp_path):
    assert expected in programs.run_example(released_tree / "examples", command, tmp_path)


def test_released_fastapi_example_runs(released_tree, tmp_path):
    programs.check_fastapi_example(released_tree / "examples", tmp_path)


def test_released_snippets_run(released_tree, tmp_path_factory):
    sources = [source for page in released_tree.rglob("*.md") for source in programs.extract_snippets(page)]
    assert sources
    for source in sources:
        programs.run_snippet(source, tmp_path_factory.mktemp("snippet"))
