"""A service process with different values for constants that no option sets."""

from tests.support import servers

LAUNCHER_SOURCE = """
from unittest import mock
from tickwheel.cli import main

for target, value in {constants!r}.items():
    mock.patch(target, value).start()
main()
"""


class PatchedServiceProcess(servers.ServiceProcess):
    """`constants` maps dotted names to values. Startup fails if one of the names does not exist."""

    def __init__(self, directory, store, constants):
        super().__init__(directory, store)
        index = self._command.index("-m")
        self._command[index : index + 2] = ["-c", LAUNCHER_SOURCE.format(constants=constants)]
