"""The README leads to every page, and repeats only figures that a page has."""

import re

from tests.docs.pages import PAGES, read


def rows(page):
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in read(page).splitlines() if line[:1] == "|"]


def test_every_page_is_in_the_table():
    assert [page for page in PAGES[1:] if f"]({page})" not in read("README.md").partition("## The manual")[2]] == []


def test_the_table_of_figures_repeats_measured_rows():
    repeated = [row for row in rows("README.md") if all(re.fullmatch(r"[\d,.]+", cell) for cell in row)]
    measured = [set(row) for row in rows("docs/performance.md")]
    assert repeated and [row for row in repeated if not any(set(row) <= each for each in measured)] == []
