"""Finds the interpreter that a model's `python` names, and unpacks it if it is an archive."""

import fcntl
import hashlib
import logging
import os
import shutil
import sys
import tarfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from trtserve import cancellation
from trtserve.backends.hashed_files import opened_unchanged, stamps
from trtserve.errors import ConfigError, TrtserveError
from trtserve.executor.python.process import Interpreter
from trtserve.locks import locked

logger = logging.getLogger(__name__)

FOLDER_NAME = "environments-v1"
_ORIGIN_NAME = "origin"  # holds the archive's path. It is written last, and locked while in use.
# An environment's own script sets what its packages need, as it does under Triton.
_ACTIVATING = ("bash", "-c", 'own=("$@"); set --; . "$0"; exec "${own[@]}"')


class _Hold:
    """Keeps an unpacked environment, against other servers too, until it is dropped."""

    def __init__(self, entry: Path) -> None:
        descriptor = os.open(entry / _ORIGIN_NAME, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def find_interpreter(given: Path | None, cache_dir: Path) -> Interpreter:
    """Raises ConfigError, at the key `python`, if there is none."""
    if given is None:
        return Interpreter((sys.executable,), {})
    path = given.absolute()  # but not resolved: a link is what makes a virtual environment
    if not path.exists():
        raise _fault(f"{path} doesn't exist. Name an interpreter, an environment or its archive")
    if path.is_dir():
        return _in_environment(path, path)
    if not os.access(path, os.R_OK) or not tarfile.is_tarfile(path):
        if not os.access(path, os.X_OK):
            raise _fault(f"{path} is neither a program nor a tar archive")
        return Interpreter((str(path),), _leading("PATH", path.parent))
    cancellation.begin_step("unpacking its environment")
    root, hold = _unpacked(path, cache_dir / FOLDER_NAME)
    return _in_environment(root, path)._replace(hold=hold)


def _in_environment(root: Path, shown: Path) -> Interpreter:
    programs = (root / "bin" / name for name in ("python3", "python"))
    if (program := next(filter(Path.exists, programs), None)) is None:
        raise _fault(f"{shown} has no bin/python, or that is a link to a file that isn't here")
    environ = _leading("PATH", program.parent) | _leading("LD_LIBRARY_PATH", root / "lib")
    script = root / "bin" / "activate"
    lead = (*_ACTIVATING, str(script)) if script.exists() and shutil.which("bash") else ()
    return Interpreter((*lead, str(program)), environ)


def _leading(variable: str, folder: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def _unpacked(archive: Path, folder: Path) -> tuple[Path, _Hold]:
    entry = folder / _key(archive)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / "unpacking.lock", f"another load to unpack into {folder}"):
            if not (entry / _ORIGIN_NAME).exists():
                _drop_outdated(folder)
                _unpack(archive, entry)
            return entry / "root", _Hold(entry)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise _fault(f"{archive} can't be unpacked: {error}") from None
    except OSError as error:
        raise TrtserveError(f"{archive} can't be unpacked into {folder}: {error}") from None


def _unpack(archive: Path, entry: Path) -> None:
    def checked(member: tarfile.TarInfo, root: str) -> tarfile.TarInfo | None:
        cancellation.check()
        return None if member.isdev() else tarfile.tar_filter(member, root)

    logger.info("unpacking %s", archive)
    try:
        with opened_unchanged(archive, None) as file, tarfile.open(fileobj=file) as content:
            content.extractall(entry / "root", filter=checked)
        (entry / "root").mkdir(parents=True, exist_ok=True)
        (entry / _ORIGIN_NAME).write_bytes(bytes(archive))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _drop_outdated(folder: Path) -> None:
    """Removes what is half unpacked, and what is unused and whose archive has changed or gone."""
    for entry in filter(Path.is_dir, folder.iterdir()):
        with suppress(BlockingIOError):
            with suppress(FileNotFoundError), (entry / _ORIGIN_NAME).open("rb") as origin:
                if _key(Path(os.fsdecode(origin.read()))) == entry.name:
                    continue
                fcntl.flock(origin, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (entry / _ORIGIN_NAME).unlink()
            shutil.rmtree(entry, ignore_errors=True)


def _key(archive: Path) -> str:
    return hashlib.sha256(ascii(stamps([archive])).encode()).hexdigest()[:32]


def _fault(text: str) -> ConfigError:
    return ConfigError.at((("python",), text))
