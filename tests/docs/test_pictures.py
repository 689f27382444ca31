"""The manual's pictures are those that their script draws, and each is shown."""

from docs import pictures
from tests.docs.pages import read


def test_the_pictures_are_current():
    on_disk = {path.stem: path.read_text() for path in pictures.FOLDER.iterdir()}
    assert on_disk == pictures.pictures(), "run `make pictures`"


def test_the_guide_shows_every_picture():
    assert [name for name in pictures.pictures() if f"](pictures/{name}.svg)" not in read("docs/layouts.md")] == []
