"""The command line: `python -m benchmarks`."""

import argparse
import shutil
import sys
import time

from benchmarks import harness, report
from benchmarks.suites import SUITE_NAMES, find_tables


def create_parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="*", default=SUITE_NAMES, help=f"suites ({', '.join(SUITE_NAMES)}) or suite.table"
    )
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmarks work")
    parser.add_argument("--rounds", type=int, help="runs of each subject, of which the median is shown")
    for name in ("subject", "case"):
        parser.add_argument(
            f"--{name}", action="append", metavar="PATTERN", help=f"only the matching {name}s; may be repeated"
        )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--publish", action="store_true", help="rewrite the tables of docs/benchmarks.md")
    output.add_argument(
        "--compare", metavar="PYTHON", help="compare with the version of tickwheel installed for this interpreter"
    )
    return parser


def compare_with_peers(tables, options):
    publish = options.publish and not options.tiny
    start_seconds = time.monotonic()
    for table, (results,) in harness.measure_tables(tables, [harness.CURRENT], options.rounds, options.tiny):
        markdown = report.format_results(table, results)
        print(markdown, end="\n\n", flush=True)
        if not options.tiny:
            print(f"{table.name} took {time.monotonic() - start_seconds:.0f} s", end="\n\n", file=sys.stderr)
            start_seconds = time.monotonic()
        if publish:
            report.publish_table(table, markdown)
    if publish or options.tiny:
        from benchmarks import chart  # imports matplotlib, which other runs do not need

        svg = chart.render_chart(report.PAGE_PATH.read_text())
        if publish:
            report.PAGE_PATH.with_suffix(".svg").write_bytes(svg)


def compare_versions(tables, options):
    other = harness.Interpreter.create_isolated(options.compare)
    print(f"This tree: {harness.CURRENT.describe_tickwheel()}\nOther: {other.describe_tickwheel()}", end="\n\n")
    tables = [table.without_peers() for table in tables]
    for table, results in harness.measure_tables(tables, [harness.CURRENT, other], options.rounds, options.tiny):
        print(report.format_comparison(table, *results), end="\n\n", flush=True)


def main():
    parser = create_parser()
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if options.compare is not None and not shutil.which(options.compare):
        parser.error(f"--compare must be a Python executable, got {options.compare!r}")
    if options.publish and (options.subject or options.case):
        parser.error("--publish rewrites whole tables, so it cannot be combined with --subject or --case")
    tables = []
    for name in options.names:
        matching_tables = find_tables(name)
        if not matching_tables:
            parser.error(f"no suite or table is named {name!r}; the suites are {', '.join(SUITE_NAMES)}")
        tables += [table.select(options.subject or ["*"], options.case or ["*"]) for table in matching_tables]
    tables = [table for table in tables if table.all_subjects and table.cases]
    if not tables:
        parser.error(f"no table has a match for --subject {options.subject or '*'} and --case {options.case or '*'}")
    if options.compare:
        compare_versions(tables, options)
    else:
        compare_with_peers(tables, options)


if __name__ == "__main__":
    main()
