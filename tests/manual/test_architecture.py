"""Keeps true the IR on the page about the architecture. Update it with: python -m tests.manual.test_architecture"""

import re

from tests.engine.listings import collect_programs
from tests.manual.test_manual import BLOCK, ROOT

PAGE = ROOT / "docs/architecture.md"
LISTING = re.compile(r"(<!-- IR after (\w+) -->\n```text\n).*?^```", re.MULTILINE | re.DOTALL)


def up_to_date(text):
    exec(BLOCK.search(text)[1].partition("print(")[0], names := {})
    programs = collect_programs(names["program"], *names["arguments"])
    return LISTING.subn(lambda found: f"{found[1]}{programs[found[2]]:brief}\n```", text)


def test_the_listings_are_what_the_passes_give():
    assert up_to_date(PAGE.read_text()) == (PAGE.read_text(), 4)


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text())[0])
