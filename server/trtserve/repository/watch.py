"""Watches one model's files for the poller, and says when a change to them has come to rest."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.errors import ConfigError
from trtserve.repository.discovery.python_files import own_files
from trtserve.repository.discovery.sources import ModelSource, checksum_paths
from trtserve.repository.images.processor import preprocessing_paths
from trtserve.repository.text.files import tokenizer_paths
from trtserve.repository.writes import Probe, Sign, probe

QUIET_S = 2.0  # for which nothing may have changed
# Finished files can have zeros and even holes, so those only make the wait longer.
_QUIET_S_BY_SIGN = {None: QUIET_S, Sign.ZEROS: 15.0, Sign.HOLES: 300.0, Sign.OPEN: float("inf")}
# Other files in its folder show that a copy goes on. But one may be a log, which never rests.
_MAX_WAIT_FOR_OTHERS_S = 60.0
_MAX_OTHER_FILES = 2000

Reading = list[ModelSource] | ConfigError  # a model's versions, or its fault


class _State(NamedTuple):
    reading: object  # what can be compared of it
    stamps: Stamps  # of the files that a load would read


class Watch:
    """Follows one model, for one thread at a time. Its callers give it the time."""

    def __init__(self) -> None:
        self.is_waiting = False  # for a change to come to rest
        self.obstacle = ""  # the sign of a write that it waits on, if it does
        self._taken = _State(None, {})
        self._seen: tuple[_State, dict[Path, Probe]] | None = None
        self._others: Stamps = {}
        self._seen_s = self._others_s = 0.0  # when those last changed
        self._ages_s: dict[Path, float] = {}  # for how long each had rested by `_seen_s`
        self._weights: dict[Path, tuple[Stamps, list[Path]]] = {}  # by the ONNX file that has them

    def take_at_start(self, reading: Reading) -> bool:
        """Takes the files as they are, unless one shows a sign of a write that may go on."""
        state = self._state(reading)
        for path in state.stamps:
            if (sign := probe(path).sign) and _age_s(path) < _QUIET_S_BY_SIGN[sign]:
                self.is_waiting = True
                return False
        self._taken = state
        return True

    def take_if_settled(self, reading: Reading, now_s: float) -> bool:
        """Says whether the model has changed since it was last taken, and has come to rest."""
        state = self._state(reading)
        self.is_waiting, self.obstacle = state != self._taken, ""
        if not self.is_waiting:
            self._seen, self._others = None, {}
            return False
        changed = (path for path, x in state.stamps.items() if x != self._taken.stamps.get(path))
        probes = {path: probe(path) for path in changed}
        if (others := stamps(islice(_folder_files(reading), _MAX_OTHER_FILES))) != self._others:
            self._others, self._others_s = others, now_s
        if (state, probes) != self._seen:
            # Files that a rollback brings back rested long before they were seen. But one whose
            # bytes have changed under the same stamp has shown that its times mean nothing.
            is_new = self._seen is None or self._seen[0] != state
            self._ages_s = {path: _age_s(path) for path in probes} if is_new else {}
            self._seen, self._seen_s = (state, probes), now_s
        still_s = now_s - self._seen_s
        for path, (_, sign) in probes.items():
            if sign and still_s + self._ages_s.get(path, 0) < _QUIET_S_BY_SIGN[sign]:
                self.obstacle = f"{path} {sign.value}"
                return False
        is_copying = now_s - self._others_s < QUIET_S and still_s < _MAX_WAIT_FOR_OTHERS_S
        if still_s < QUIET_S or is_copying:
            return False
        self._taken, self._seen, self._others, self.is_waiting = state, None, {}, False
        return True

    def unchanged_check(self) -> Callable[[], None]:
        """Returns a check that the files are as last taken, as a load may have read half of one."""
        taken = self._taken.stamps

        def check() -> None:
            for path, stamp in stamps(taken).items():
                if stamp != taken[path]:
                    raise ConfigError(f"{path} changed during the load, which will be made again")

        return check

    def _state(self, reading: Reading) -> _State:
        if isinstance(reading, ConfigError):
            return _State(str(reading), {})
        known, self._weights = self._weights, {}
        paths: list[Path] = []
        for source in reading:
            paths += _named_files(source)
            if isinstance(path := source.location, Path) and source.suffix_of(path) == ".onnx":
                stamp, (known_stamp, weights) = stamps([path]), known.get(path, (None, []))
                if stamp != known_stamp:
                    weights = _external_weights(path)
                self._weights[path] = stamp, weights
                paths += weights
        return _State((reading, reading[0].stored_versions), stamps(paths))


def _age_s(path: Path) -> float:
    """Returns a file's age by its ctime, since robocopy backdates the mtime while it writes."""
    with suppress(OSError):
        return max(time.time() - path.stat().st_ctime, 0)
    return 0


def _named_files(source: ModelSource) -> list[Path]:
    """Returns the files that its load would read, or look for, less external weights."""
    paths = [source.own_config_path, *source.local_paths, *source.config.data_paths]
    if source.triton and source.triton.origin.endswith(".pbtxt"):
        paths.append(Path(source.triton.origin))
    paths += [*source.config.plugins, *checksum_paths(source)]
    if source.config.ensemble:  # whose location is a folder
        paths = [each for each in paths if each != source.location]
    elif source.config.backend:
        paths += own_files(source)
    with suppress(Exception):  # which its load reports, and which mustn't stop the poll
        paths += [*preprocessing_paths(source), *tokenizer_paths(source)]
    return [path for path in paths if isinstance(path, Path)]


def _external_weights(path: Path) -> list[Path]:
    from trtserve.backends.onnx.file import read_onnx_file

    with suppress(Exception):  # whatever is wrong with the file, its load reports
        names = read_onnx_file(path).external_files
        return [path.parent / name for name in names if "\0" not in name]
    return []


def _folder_files(reading: Reading) -> Iterator[Path]:
    if isinstance(reading, list) and (config_path := reading[0].own_config_path):
        with suppress(RecursionError):  # folders nested a thousand deep
            for folder, _, names in os.walk(config_path.parent):
                yield Path(folder)
                yield from (Path(folder, name) for name in names)
