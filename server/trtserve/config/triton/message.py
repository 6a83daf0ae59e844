"""Triton's ModelConfig message: from a config.pbtxt or from JSON, and back to JSON."""

import copyreg
import re
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from tritonclient.grpc import model_config_pb2

from trtserve.config.document import MAX_CONFIG_BYTES, decode, read_bytes
from trtserve.config.fields import suggest
from trtserve.errors import ConfigError

_MAX_ERROR_CHARACTERS = 400


def new_message() -> Any:
    return model_config_pb2.ModelConfig()


def datatype_name(number: int) -> str | None:
    """Returns the protocol's name for one of the message's datatypes, or None for none."""
    name = model_config_pb2.DataType.Name(number).removeprefix("TYPE_")
    return {"INVALID": None, "STRING": "BYTES"}.get(name, name)


def type_name(datatype: str) -> str:
    return f"TYPE_{datatype}".replace("BYTES", "STRING")


def read_message(path: Path) -> Any:
    """Reads a config.pbtxt."""
    return parse_message(path, read_bytes(path, MAX_CONFIG_BYTES))


def parse_message(path: Path, content: bytes) -> Any:
    """Parses a config.pbtxt that has already been read."""
    # Triton reads bytes, so its files have comments in any encoding. Text pasted from a web page
    # has no-break spaces.
    text = decode(content, path, errors="replace").replace("\N{NO-BREAK SPACE}", " ")
    try:
        return text_format.Parse(re.sub(r"\r\n?", "\n", text), new_message())
    except text_format.ParseError as error:
        line = f":{error.GetLine()}" if error.GetLine() else ""
        raise ConfigError(f"{path}{line}: is not a valid Triton config: {_cause(error)}") from None
    except ValueError as error:  # such as an escape that gives no character
        raise ConfigError(f"{path}: is not a valid Triton config: {_cause(error)}") from None
    except RecursionError:
        raise ConfigError(f"{path}: is nested too deeply") from None


def parse_json(text: str, origin: str) -> Any:
    try:
        if not text.lstrip().startswith("{"):
            raise ValueError("expected a JSON object")
        return json_format.Parse(text, new_message())
    except (json_format.ParseError, ValueError, RecursionError) as error:
        raise ConfigError(f"{origin}: is not a valid Triton config: {_cause(error)}") from None


def to_json(message: Message) -> dict[str, Any]:
    """Returns a message as Triton writes it. protobuf's own printer would quote 64-bit integers.

    Defaults are there, but an unset message is absent: perf_analyzer goes by a key's presence.
    """
    body: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value: Any = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            body[field.name] = {str(key): _value(inner, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            body[field.name] = [_value(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            body[field.name] = _value(field, value)
    return body


def _value(field: Any, value: Any) -> Any:
    if field.type == FieldDescriptor.TYPE_ENUM:
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else value
    return to_json(value) if field.message_type else value


def _cause(error: Exception) -> str:
    text = re.sub(r"^\d+:\d+ : ", "", str(error).partition("\n")[0])
    if found := re.search(r'Message type "(inference\.[\w.]+)" has no field named "(\w+)"', text):
        pool = model_config_pb2.DESCRIPTOR.pool
        names = list(pool.FindMessageTypeByName(found[1]).fields_by_name)
        text = f"unknown field '{found[2]}'. {suggest(found[2], names)}"
    elif text.startswith("'//"):
        text += " Comments start with #"
    return text[:_MAX_ERROR_CHARACTERS]


def _from_bytes(content: bytes) -> Any:
    return model_config_pb2.ModelConfig.FromString(content)


# It is sent between the server's processes, and its class names a module that doesn't exist.
copyreg.pickle(
    model_config_pb2.ModelConfig, lambda message: (_from_bytes, (message.SerializeToString(),))
)
