"""Translates Triton's `sequence_batching` into `sequences`, and back."""

from collections.abc import Callable
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelSequenceBatching

from trtserve.config.model import ModelConfig
from trtserve.config.triton.message import datatype_name, type_name

Keys = dict[str, Any]

_DEFAULT_IDLE_US = 1_000_000
_INITIAL_FOLDER = "initial_state"
_KINDS = {f"CONTROL_SEQUENCE_{each.upper()}": each for each in ("start", "end", "ready")}
_KINDS["CONTROL_SEQUENCE_CORRID"] = "id"
_VALUE_FIELDS = {"INT32": "int32_false_true", "FP32": "fp32_false_true", "BOOL": "bool_false_true"}
_MAX_INT32 = (1 << 31) - 1


def sequence_keys(config: Any, instance_count: int, file: Callable[[str], str]) -> Keys:
    """Returns the keys of a config that has `sequence_batching`. Raises ValueError."""
    given = config.sequence_batching
    is_oldest = given.HasField("oldest")
    own = given.oldest if is_oldest else given.direct
    slots = (is_oldest and own.max_candidate_sequences) or max(config.max_batch_size, 1)
    sequences = {
        "strategy": "oldest" if is_oldest else "direct",
        "slots": slots * instance_count,
        "idle_timeout": f"{given.max_sequence_idle_microseconds or _DEFAULT_IDLE_US}us",
        "controls": _by_name([(each.name, _control(each)) for each in given.control_input]),
        "states": _by_name([(each.input_name, _state(each, file)) for each in given.state]),
    }
    batching: Keys = {"enabled": "by_graph", "max_delay": f"{own.max_queue_delay_microseconds}us"}
    if is_oldest:
        batching["preferred_sizes"] = list(own.preferred_batch_size)
    elif own.max_queue_delay_microseconds:
        # It waits only for so many slots to have a chunk, and so with 0 not at all.
        least = max(-int(-own.minimum_slot_utilization * slots // 1), 1)
        batching["preferred_sizes"] = list(range(least, min(slots, least + 1024) + 1))
        batching["max_delay"] = batching["max_delay"] if least > 1 else "0"
    return {"sequences": sequences, "batching": batching, "queue": {"priority_levels": 1}}


def _by_name(entries: list[tuple[str, Keys]]) -> Keys:
    if len(found := dict(entries)) < len(entries) or "" in found:
        raise ValueError("sequence_batching: each control_input and state needs a name of its own")
    return found


def _control(given: Any) -> Keys:
    lead = f"sequence_batching: control_input {given.name!r}"
    if len(given.control) != 1:
        raise ValueError(f"{lead} must have exactly one control")
    (control,) = given.control
    kind = _KINDS[ModelSequenceBatching.Control.Kind.Name(control.kind)]
    lists = {key: [*x] for key, field in _VALUE_FIELDS.items() if (x := getattr(control, field))}
    if kind == "id":
        return {"kind": kind, "datatype": datatype_name(control.data_type)}
    if len(lists) != 1:
        raise ValueError(f"{lead} must have exactly one of {', '.join(_VALUE_FIELDS.values())}")
    ((datatype, values),) = lists.items()
    return {"kind": kind, "datatype": datatype, "values": list(map(float, values))}


def _state(given: Any, file: Callable[[str], str]) -> Keys:
    keys = {"output": given.output_name, "datatype": datatype_name(given.data_type)}
    if len(given.initial_state) > 1:
        raise ValueError(f"sequence_batching: state {given.input_name!r} has two initial_states")
    initial: Keys = {}
    for each in given.initial_state:
        if each.data_type != given.data_type:
            raise ValueError(
                f"sequence_batching: state {given.input_name!r} and its initial_state differ in "
                "data_type"
            )
        name = each.data_file and f"{_INITIAL_FOLDER}/{file(each.data_file)}"
        initial = {"initial_dims": list(each.dims) or None, "initial_file": name or None}
    return keys | {"dims": list(given.dims) or None} | initial


def set_sequence_batching(message: Any, config: ModelConfig, *, is_translated: bool) -> None:
    """Writes `sequences` into Triton's message, unless that is where it came from."""
    own, target = config.sequences, message.sequence_batching
    assert own is not None
    target.max_sequence_idle_microseconds = -(-own.idle_timeout_ns // 1000)
    if is_translated:
        return
    strategy = getattr(target, own.strategy)
    strategy.max_queue_delay_microseconds = config.batching.max_delay_ns // 1000
    if own.strategy == "oldest":
        strategy.max_candidate_sequences = min(
            -(-config.slot_count // config.instances), _MAX_INT32
        )
    del target.control_input[:], target.state[:]
    for name, each in own.controls.items():
        kind = next(key for key, word in _KINDS.items() if word == each.kind)
        control = target.control_input.add(name=name).control.add(kind=kind)
        if each.kind == "id":
            control.data_type = type_name(each.datatype or "INVALID")
        elif each.datatype == "BOOL":
            control.bool_false_true[:] = map(bool, each.values)
        elif each.datatype == "INT32":
            control.int32_false_true[:] = map(int, each.values)
        else:
            control.fp32_false_true[:] = each.values
    for name, state in own.states.items():
        datatype = type_name(state.datatype or "INVALID")
        target.state.add(
            input_name=name, output_name=state.output, data_type=datatype, dims=state.dims
        )
