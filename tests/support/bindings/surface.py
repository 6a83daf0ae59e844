"""Prints a module's public names as JSON. Its arguments are MODULE [ORIGIN...].

Members of classes are included, and an enumeration's members come with their values. With origins,
only the classes and functions that were defined in those packages count.
"""

import importlib
import json
import sys
from collections.abc import Iterator


def names(owner: object, prefix: str = "") -> Iterator[str]:
    members = getattr(owner, "__members__", None) or getattr(owner, "names", {})
    for name in sorted({*dir(owner), *members} - {*dir(int), *dir(Exception)}):
        value = getattr(owner, name, None)
        if not name.startswith("_"):
            yield f"{prefix}{name}={int(value)}" if name in members else prefix + name
            if isinstance(value, type) and prefix.count(".") < 2:
                yield from names(value, f"{prefix}{name}.")


if __name__ == "__main__":
    module, origins = importlib.import_module(sys.argv[1]), tuple(sys.argv[2:])

    def counts(name: str) -> bool:
        top = getattr(module, name.partition(".")[0])
        return not origins or getattr(top, "__module__", "").startswith(origins)

    print(json.dumps(list(filter(counts, names(module)))))
