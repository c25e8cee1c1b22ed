"""The tables of docs/accuracy.md that commands write."""

import re
from pathlib import Path

from explorer.files import write_atomically

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def write_table(name, text):
    """Replace what is between `<!-- name -->` and `<!-- end -->`."""
    page, count = re.subn(
        rf"(<!-- {name} -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{text}\n\n{found[2]}",
        PAGE.read_text("utf-8"),
        flags=re.DOTALL,
    )
    assert count == 1, f"{PAGE} has no place for the table {name!r}"
    write_atomically(PAGE, page)
