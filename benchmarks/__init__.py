"""Benchmarks of tickwheel against its fastest peers. Run `make bench`, or `python -m benchmarks --help`.

`suites` define the tables, `adapters` wrap the subjects, `harness` runs each measurement in a `child` process,
and `report` and `chart` present the results.
"""
