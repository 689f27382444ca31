"""Links within the repository lead to a file, and to a heading in it."""

import re

import pytest

from tests.docs.pages import FENCE, PAGES, ROOT, read


def prose(page):
    return FENCE.sub("", read(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:collectives|dtensor|parallel|checkpoint|launch|tests)/[\w/.]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []
