"""The examples and the code in the documentation run, and the documentation's links resolve."""

import re

import pytest

from tests.support import programs
from tests.support.programs import REPOSITORY_ROOT, extract_snippets

EXAMPLES = REPOSITORY_ROOT / "examples"
PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(("command", "expected"), programs.EXAMPLE_RUNS)
def test_example_prints_expected_output(command, expected, tmp_path):
    assert expected in programs.run_example(EXAMPLES, command, tmp_path)


def test_fastapi_example_runs_each_timer_once(tmp_path):
    programs.check_fastapi_example(EXAMPLES, tmp_path)


@pytest.mark.parametrize(
    "source", [pytest.param(source, id=page.stem) for page in PAGES for source in extract_snippets(page)]
)
def test_snippet_runs_and_prints_what_its_comments_say(source, tmp_path):
    output = programs.run_snippet(source, tmp_path)
    for expected in re.findall(r"# prints: (.*)", source):
        assert expected in output


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
