"""What a true diagnosis of each fault says. Model-labelled from the faults' sources.

A line holds a name and three patterns, each optional: the cause; the trigger, which a boundary may name
instead; and the place, which is true of the fault but does not find it.
"""

import importlib
import re
from typing import NamedTuple

from gallery import KINDS

TABLES = {kind: importlib.import_module(f"gallery.{kind}.labels").TABLE for kind in KINDS}


class Label(NamedTuple):
    cause: str = ""
    trigger: str = ""
    place: str = ""

    def grade(self, diagnosis):
        """Whether the words are right, uninformative or wrong."""
        sentences = re.split(r"(?<=\.) (?=[A-Z])", diagnosis) if diagnosis else []
        claims = [sentence for sentence in sentences if not sentence.startswith("It fails ")]
        boundary = " ".join(sentence for sentence in sentences if sentence.startswith("It fails only"))
        # The audit has shown such a sentence true by running the failed laws again under that setting.
        unproved = [
            claim for claim in claims if not claim.startswith(("It is right with", "If that is intended"))
        ]
        if not all(says(self.cause, claim) or says(self.place, claim) for claim in unproved):
            return "wrong"
        found = any(says(self.cause, claim) for claim in claims) or says(self.trigger, boundary)
        return "right" if found else "uninformative"


def says(pattern, text):
    return bool(pattern and re.search(pattern, text))


LABELS = {
    (kind, name): Label(*patterns)
    for kind, table in TABLES.items()
    for name, *patterns in (map(str.strip, line.split(";")) for line in table.strip().splitlines())
}
