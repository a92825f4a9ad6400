"""Scripts that benchmarks run in separate processes."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


def start_program(name, *arguments, **popen_options):
    script_path = Path(__file__).with_name(f"{name}.py")
    return subprocess.Popen([sys.executable, script_path, *map(str, arguments)], **popen_options)


@contextmanager
def run_in_background(name, *arguments):
    """Run a program until the `with` block ends."""
    with start_program(name, *arguments) as process:
        try:
            yield
        finally:
            process.kill()
