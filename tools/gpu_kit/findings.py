"""What a part finds. Each finding is written at once, so that a crash loses none."""

import json
import time
import traceback
from contextlib import contextmanager

PASSED, FAILED, SKIPPED, MEASURED = "passed", "failed", "skipped", "measured"
WHOLE_PART = "the whole part"  # as a finding's name


class Findings:
    def __init__(self, path, deadline):
        self._path = path
        self._deadline = deadline  # in Unix time

    @property
    def seconds_left(self):
        return self._deadline - time.time()

    def check(self, name, holds, detail, **figures):
        self.add(name, PASSED if holds else FAILED, detail, figures)

    def skip(self, name, reason):
        self.add(name, SKIPPED, reason)

    def measure(self, name, detail, **figures):
        """Figures that have no right value, and so neither pass nor fail."""
        self.add(name, MEASURED, detail, figures)

    @contextmanager
    def attempt(self, name):
        """An exception inside is a failure of that name, and the part goes on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            self.add(name, FAILED, f"{type(error).__name__}: {cause}")

    def add(self, name, status, detail, figures=None):
        finding = {"name": name, "status": status, "detail": detail, "figures": figures or {}}
        with self._path.open("a") as file:
            print(json.dumps(finding), file=file)


def read_findings(path):
    """Without a last line that a kill cut short."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
