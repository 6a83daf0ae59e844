"""Logs go to standard error or a file, as plain lines or as one JSON object a line."""

import json
import logging
import re
from collections.abc import Collection
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from trtserve.errors import ConfigError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _JsonFormatter(logging.Formatter):
    """Writes a record as one JSON object.

    A record's `fields`, given through `extra`, become keys of its object.
    """

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _PlainFormatter(logging.Formatter):
    """Writes a record as text, with control characters escaped.

    A message may quote a caller, who must not steer a terminal or start a record of its own.
    """

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], super().format(record))
        return re.sub(r"\n(?=\d)", "\n    ", text)


def configure_logging(log_format: str, log_level: str, log_file: Path | None = None) -> None:
    handler = _file_handler(log_file) if log_file else logging.StreamHandler()
    plain = _PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else plain)
    # Libraries speak up only from warnings on.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("trtserve").setLevel(log_level.upper())


def mute_levels(levels: Collection[int]) -> None:
    """Drops records of exactly those levels, as Triton has a switch for each."""
    for handler in logging.getLogger().handlers:
        handler.addFilter(lambda record: record.levelno not in levels)


def log_last_error(error: Exception) -> None:
    """Logs why the command ends. That goes to standard error too, wherever the log goes."""
    root, console = logging.getLogger(), logging.StreamHandler()
    for handler in list(root.handlers):
        handler.filters.clear()
        if isinstance(handler, _FileHandler):
            console.setFormatter(handler.formatter)
            root.addHandler(console)
    root.error("%s", error)


class _FileHandler(WatchedFileHandler):
    """Opens the file again once logrotate has moved it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # from opening it, which would end the thread that logs
            self.handleError(record)


def _file_handler(path: Path) -> logging.Handler:
    try:
        return _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise ConfigError(f"--log-file: {path} can't be written: {error.strerror}") from None
