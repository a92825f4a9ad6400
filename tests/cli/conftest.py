import json

import pytest
from click.testing import CliRunner

from tickwheel.cli._commands import root_command


@pytest.fixture
def run_cli(store):
    """Run a command on `store` in this process, and return its output, decoded if the command has --json."""

    def run_command(*arguments, expected_exit_code=0):
        command_line = [*map(str, arguments), "--store", str(store)]
        result = CliRunner().invoke(root_command, command_line, catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run_command
