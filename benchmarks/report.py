"""Formats results as Markdown tables, and publishes them in docs/benchmarks.md.

`results` is always `{subject: {(case, metric): median}}`.
"""

import math
import platform
import re
import sys
import sysconfig
from pathlib import Path

PAGE_PATH = Path(__file__).parent.parent / "docs" / "benchmarks.md"
MAX_VALUE_COLUMNS = 8

_ABI_SUFFIX = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
PYTHON_VERSION = platform.python_version() + _ABI_SUFFIX
PYTHON_MINOR_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}{_ABI_SUFFIX}"


def format_value(value):
    """Round to three significant digits, and show at most two decimals."""
    if not value:
        return "0"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{min(max(decimals, 0), 2)}f}"


def format_markdown_table(label_headers, value_headers, rows):
    """Labels are aligned left, and values right."""
    header, *body = [f"| {' | '.join(cells)} |" for cells in [[*label_headers, *value_headers], *rows]]
    separator = "|" + "---|" * len(label_headers) + "--:|" * len(value_headers)
    return "\n".join([header, separator, *body])


def compute_ratio(table, metric, value, reference_values):
    """Compare `value` with the best of `reference_values`: above 1 if it is better, and None if undefined."""
    if not reference_values or min(value, *reference_values) <= 0:
        return None
    if table.is_higher_better(metric):
        return value / max(reference_values)
    return min(reference_values) / value


def get_peer_values(table, results, case, metric):
    return [results[peer][case, metric] for peer in table.peers if (case, metric) in results.get(peer, {})]


def compute_share(table, results, subject, case, metric):
    """Return a rate as a fraction of the rate in `table.share_of`, or None if there is no such rate."""
    if metric not in table.share_metrics or case == table.share_of:
        return None
    if table.share_of in table.cases:
        reference_value = results[subject].get((table.share_of, metric))
    else:
        reference_value = results.get(table.share_of, {}).get((case, metric))
    return results[subject][case, metric] / reference_value if reference_value else None


def format_cell(table, results, subject, case, metric):
    """Return the median and, for tickwheel, its share and its ratio to the best peer in `case` or the first case."""
    value = results[subject].get((case, metric))
    if value is None:
        return ""
    if subject not in table.subjects or metric.startswith("%"):
        return format_value(value)
    peer_values = get_peer_values(table, results, case, metric)
    peer_values = peer_values or get_peer_values(table, results, table.first_case, metric)
    ratio = compute_ratio(table, metric, value, peer_values)
    share = compute_share(table, results, subject, case, metric)
    comparisons = [] if ratio is None else [f"**{ratio:.2f}×**"]
    if share is not None:
        comparisons.append(f"{share:.0%}" if share >= 0.1 else f"{share:.1%}")
    return f"{format_value(value)} ({', '.join(comparisons)})" if comparisons else format_value(value)


def format_results(table, results):
    """Use one row for each subject or, if that needs more than MAX_VALUE_COLUMNS, one for each case and subject."""
    title = f"{table.title} (Python {PYTHON_VERSION})"
    columns = [(case, metric) for case in table.cases for metric in table.metrics]
    if len(columns) <= MAX_VALUE_COLUMNS:
        headers = [f"{case}: {metric}" if case else metric for case, metric in columns]
        rows = [
            [subject, *(format_cell(table, results, subject, *column) for column in columns)] for subject in results
        ]
        return format_markdown_table([title], headers, rows)
    rows = []
    for case in table.cases:
        for subject in results:
            cells = [format_cell(table, results, subject, case, metric) for metric in table.metrics]
            if any(cells):
                rows.append([subject, case, *cells])
    return format_markdown_table([title, "Case"], table.metrics, rows)


def format_comparison(table, current_results, other_results):
    """Show the medians of two versions of tickwheel, and a ratio that is above 1 if the current one is better."""
    rows = []
    for subject, medians in current_results.items():
        for (case, metric), value in medians.items():
            other_value = other_results.get(subject, {}).get((case, metric))
            if metric not in table.metrics or other_value is None:
                continue
            ratio = 1 if value == other_value else compute_ratio(table, metric, value, [other_value])
            ratio_text = "" if ratio is None else f"{ratio:.2f}"
            rows.append([subject, case, metric, format_value(value), format_value(other_value), ratio_text])
    return format_markdown_table([table.name, "Case", "Metric"], ["this tree", "other", "ratio"], rows)


def publish_table(table, markdown):
    """Replace the table under the page's marker, if it has one for this version of Python."""
    marker = f"<!-- {table.name} {PYTHON_MINOR_VERSION} -->\n"
    page = PAGE_PATH.read_text()
    PAGE_PATH.write_text(re.sub(re.escape(marker) + r"(\|.*\n)*", lambda _: f"{marker}{markdown}\n", page))
