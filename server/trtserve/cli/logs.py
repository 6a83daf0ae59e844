"""Logs go to standard error, as plain lines or as one JSON object a line."""

import json
import logging
import re
from datetime import UTC, datetime

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _JsonFormatter(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys of its object."""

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
    """A message may quote a caller, who must not steer a terminal or start a record of its own."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], super().format(record))
        return re.sub(r"\n(?=\d)", "\n    ", text)


def configure_logging(log_format: str, log_level: str) -> None:
    handler = logging.StreamHandler()
    plain = _PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else plain)
    # Libraries speak up only from warnings on.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("trtserve").setLevel(log_level.upper())
