"""Running Python in a subprocess."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]  # the working directory for a script that imports from `tests`

_LAG_WARNING = re.compile(r"timers are running [\d.]+ s behind: .*\n")


def run_python(*arguments, **options):
    """Run the interpreter with `arguments`, passing `options` to `subprocess.run`, and capture its output.

    The warning that timers are late is removed from `stderr`, because a loaded machine can cause it in any test.
    """
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60, **options)
    process.stderr = _LAG_WARNING.sub("", process.stderr)
    return process


def run_python_source(source, **options):
    """Run the dedented `source`, ignoring the DeprecationWarning for a fork in a multi-threaded process."""
    return run_python("-W", "ignore:This process", "-c", textwrap.dedent(source), **options)


def assert_script_succeeds(source, **options):
    """Assert that `source` exits with status 0 and writes nothing to stderr. Returns its stdout."""
    process = run_python_source(source, **options)
    assert process.returncode == 0, f"exit status {process.returncode}, stderr:\n{process.stderr}"
    assert process.stderr == "", process.stderr
    return process.stdout
