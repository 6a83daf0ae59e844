"""Does the work of Triton's `checksum` repository agent: verifies a model's files before a load."""

import hashlib
from pathlib import Path

from trtserve.config.document import open_file
from trtserve.errors import ConfigError
from trtserve.repository.discovery.sources import ModelSource


def checksum_paths(source: ModelSource) -> list[Path]:
    """Returns the files that its config gives checksums for."""
    return [path for _, path, _ in _listed(source)]


def verify_checksums(source: ModelSource) -> None:
    """Raises ConfigError, in the agent's words, if a file doesn't have its checksum."""
    for name, path, expected in _listed(source):
        with open_file(path) as file:
            digest = hashlib.md5(usedforsecurity=False)
            while block := file.read(1 << 20):
                digest.update(block)
        if digest.hexdigest() != expected:
            raise ConfigError(
                f"Mismatched MD5 hash for file {name}, expect: {expected[:120]}, got: "
                f"{digest.hexdigest()}. Copy the file again, or correct model_repository_agents"
            )


def _listed(source: ModelSource) -> list[tuple[str, Path, str]]:
    if not (source.triton and source.own_config_path):
        return []
    folder = source.own_config_path.parent
    return [(name, folder / name, digest) for name, digest in source.triton.checksums]
