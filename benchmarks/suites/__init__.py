"""Each suite defines `TABLES`: what is measured, on which subjects and in which cases."""

from importlib import import_module

SUITE_NAMES = ["wheel", "features", "aio", "durable", "drain", "service", "workloads"]


def find_tables(name):
    """Return the tables that `name` selects. It is either `suite` or `suite.table`."""
    suite_name = name.partition(".")[0]
    if suite_name not in SUITE_NAMES:
        return []
    return [table for table in import_module(f"{__name__}.{suite_name}").TABLES if name in (suite_name, table.name)]
