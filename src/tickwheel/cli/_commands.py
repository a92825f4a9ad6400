"""The complete command tree. Importing a module of commands registers them on `root_command`."""

from tickwheel.cli import _backup_commands, _long_running_commands, _timer_commands  # noqa: F401
from tickwheel.cli._base import root_command

__all__ = ["root_command"]
