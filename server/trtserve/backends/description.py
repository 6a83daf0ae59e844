"""What a cache entry records of its engine, so that this can be told without loading it."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from trtserve.spec.profiles import AxisRange
from trtserve.spec.tensors import Signature

_FILE_NAME = "description.json"


@dataclass(frozen=True)
class Description:
    """Its fields, and those of the types in it, are a stored format: add to them, never rename."""

    signature: Signature
    ranges: tuple[dict[str, tuple[AxisRange, ...]], ...]  # for each profile, by input
    activation_bytes: tuple[int | None, ...]  # for each profile, one run at its largest shapes
    weights_bytes: int | None = None

    @staticmethod
    def read(folder: Path) -> "Description | None":
        """None if the backend writes none."""
        path = folder / _FILE_NAME
        return TypeAdapter(Description).validate_json(path.read_bytes()) if path.exists() else None

    def write(self, folder: Path) -> None:
        (folder / _FILE_NAME).write_bytes(TypeAdapter(Description).dump_json(self, indent=1))
