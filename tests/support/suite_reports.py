"""The folder through which a suite and the ranks of its job talk. It outlives a rank that crashes."""

import json
from pathlib import Path

COLLECTION = "collection"


def heading(test):
    """What each rank prints before a test, so that the test's output can be told from earlier ones'."""
    return f"\n>>> {test}\n"


class Reports:
    """Each rank reports on the COLLECTION, and then on each test under its position in the plan."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def write_plan(self, tests):
        (self.folder / "plan").write_text(json.dumps(tests))

    def read_plan(self):
        return json.loads((self.folder / "plan").read_text())

    def write(self, subject, rank, **report):
        partial = self.folder / f"partial.{rank}"
        partial.write_text(json.dumps(report))
        partial.rename(self.folder / f"{subject}.{rank}")

    def read(self, subject, ranks):
        """By rank, for those that have reported."""
        paths = {rank: self.folder / f"{subject}.{rank}" for rank in range(ranks)}
        return {rank: json.loads(path.read_text()) for rank, path in paths.items() if path.exists()}

    def stacks(self, rank):
        """The file where a rank writes its threads' stacks on SIGUSR2."""
        return self.folder / f"stacks.{rank}"
