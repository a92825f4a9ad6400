"""Installs the committed project in clean environments outside the checkout. `make test-install` runs these tests."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.programs import REPOSITORY_ROOT, extract_snippets
from tests.support.waiting import wait_until

CLEAN_VARIABLES = {
    name: value for name, value in os.environ.items() if not name.startswith(("TICKWHEEL", "PYTHONPATH"))
}
IN_PROCESS_SNIPPET, *_, DURABLE_SNIPPET = extract_snippets(REPOSITORY_ROOT / "README.md")

uses_wheel = pytest.mark.xdist_group("wheel")  # one process runs these tests, so the wheel is built once


class VirtualEnvironment:
    def __init__(self, directory):
        self.directory = directory
        self.bin_directory = directory / "venv" / "bin"
        venv.create(directory / "venv")

    def run_command(self, command, expect_success=True, **variables):
        process = subprocess.run(
            command, cwd=self.directory, env=CLEAN_VARIABLES | variables, capture_output=True, text=True
        )
        output = process.stdout + process.stderr
        assert (process.returncode == 0) == expect_success, output
        return output

    def run_program(self, name, *arguments, **options):
        return self.run_command([self.bin_directory / name, *arguments], **options)

    def run_pip(self, *arguments, **options):
        pip = [sys.executable, "-m", "pip", "--python", self.bin_directory / "python"]
        return self.run_command([*pip, *arguments], **options)

    def install(self, requirement, **options):
        return self.run_pip("install", "--no-compile", requirement, **options)

    def is_compiled(self):
        self.run_program("python", "-c", IN_PROCESS_SNIPPET)
        return self.run_program("python", "-c", "import tickwheel; print(tickwheel.compiled)") == "True\n"


@pytest.fixture
def environment(tmp_path):
    return VirtualEnvironment(tmp_path)


def build_distribution(directory, pattern, *build_options):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY_ROOT, directory], check=True)
    command = [sys.executable, "-m", "build", *build_options, directory]
    subprocess.run(command, check=True, env=CLEAN_VARIABLES, capture_output=True)
    return next(directory.glob(f"dist/{pattern}"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from an sdist, which checks that the sdist is complete."""
    return build_distribution(tmp_path_factory.mktemp("wheel"), "*.whl")


@uses_wheel
def test_each_extra_is_named_when_missing_and_works_when_installed(environment, wheel, tmp_path):
    def run_cli(*arguments, **options):
        return environment.run_program("tickwheel", *arguments, **options)

    environment.install(wheel)
    assert environment.is_compiled()
    installed = {line.partition("==")[0].split()[0] for line in environment.run_pip("freeze").splitlines()}
    assert installed == {"tickwheel", "cronsim", "tzdata"}
    assert "tickwheel[durable]" in run_cli("stats", expect_success=False)
    assert "tickwheel[durable]" in environment.run_program("python", "-c", DURABLE_SNIPPET, expect_success=False)

    environment.install(f"{wheel}[durable]")
    environment.run_program("python", "-c", DURABLE_SNIPPET)
    assert "pending" in run_cli("schedule", "t", "--in", "1h", "--store", "t.db")
    assert "tickwheel[redis]" in run_cli("stats", "--store", "redis://127.0.0.1:1", expect_success=False)
    assert "tickwheel[service]" in run_cli("serve", "--store", "t.db", expect_success=False)

    environment.install(f"{wheel}[redis]")
    with servers.RedisServer(tmp_path) as redis:
        assert "pending" in run_cli("schedule", "t", "--in", "1h", "--store", redis.url)

    environment.install(f"{wheel}[service]")
    port = servers.find_free_port()
    token_variable = {"TICKWHEEL_TOKEN": "t"}
    command = [environment.bin_directory / "tickwheel", "serve", "--store", "t.db", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, env=CLEAN_VARIABLES | token_variable) as service:
        try:
            wait_until(lambda: servers.is_listening(port))
            assert '"pending":1' in run_cli("stats", "--json", "--store", f"http://127.0.0.1:{port}", **token_variable)
        finally:
            service.terminate()


@uses_wheel
def test_type_checker_flags_exactly_the_invalid_calls(environment, wheel):
    environment.install(f"{wheel}[durable]")
    program = Path(shutil.copy(Path(__file__).with_name("typed_program.py"), environment.directory))
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", "venv/bin/python", program.name]
    output = environment.run_command(command, expect_success=False)
    flagged_lines = {int(line.split(":")[1]) for line in output.splitlines() if ": error" in line}
    source_lines = program.read_text().splitlines()
    assert flagged_lines == {number for number, line in enumerate(source_lines, 1) if "# invalid" in line}, output


@pytest.mark.xdist_group("source")
def test_sdist_without_a_compiler_names_the_uncompiled_install_which_works(environment, tmp_path):
    sdist = build_distribution(tmp_path / "clone", "*.tar.gz", "--sdist")
    no_compiler = {"CC": "false", "PIP_NO_CACHE_DIR": "1"}
    assert "TICKWHEEL_NO_COMPILE=1" in environment.install(sdist, expect_success=False, **no_compiler)
    environment.install(f"{sdist}[all]", TICKWHEEL_NO_COMPILE="1", **no_compiler)
    assert not environment.is_compiled()
    environment.run_program("python", "-c", DURABLE_SNIPPET)


@pytest.mark.xdist_group("source")
def test_git_url_installs_compiled(environment):
    environment.install(f"tickwheel[durable] @ git+file://localhost{REPOSITORY_ROOT}")
    assert environment.is_compiled()
    environment.run_program("python", "-c", DURABLE_SNIPPET)
