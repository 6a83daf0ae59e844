"""Parses and formats sizes and durations, as people write them."""

import re
from decimal import Decimal

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([^\d\s]*)\s*")

_BYTES_PER_UNIT = dict.fromkeys(("", "b", "byte", "bytes"), 1)
for _power, _prefix in enumerate("kmgt", start=1):
    _BYTES_PER_UNIT[f"{_prefix}b"] = 1000**_power
    _BYTES_PER_UNIT |= dict.fromkeys((_prefix, f"{_prefix}i", f"{_prefix}ib"), 1024**_power)

# The first name of each is the one that is printed.
_DURATIONS = {
    3600 * 10**9: ("h", "hr", "hrs", "hour", "hours"),
    60 * 10**9: ("min", "m", "mins", "minute", "minutes"),
    10**9: ("s", "sec", "secs", "second", "seconds"),
    10**6: ("ms", "msec"),
    10**3: ("us", "μs", "usec"),
    1: ("ns",),
}
_NS_PER_UNIT = {name: unit_ns for unit_ns, names in _DURATIONS.items() for name in names}

SIZE_UNITS = tuple(_BYTES_PER_UNIT)
DURATION_UNITS = tuple(_NS_PER_UNIT)


def parse_size_bytes(text: str) -> int:
    """Parses a size. `GB` is 10^9, `GiB` and a bare `g` are 2^30, and a bare number is bytes."""
    return _parse(text, _BYTES_PER_UNIT, "a size such as 512MiB, 2GB or 2g")


def parse_share_bytes(text: str, whole_bytes: int) -> int:
    """Parses a size, or a percentage of the whole."""
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", text):
        if float(match[1]) > 100:
            raise ValueError(f"got {text!r}, expected at most 100%")
        return int(whole_bytes * Decimal(match[1]) / 100)
    return parse_size_bytes(text)


def parse_duration_ns(text: str) -> int:
    """Parses a duration. Any but zero needs its unit: a bare 5 could be seconds or microseconds."""
    if re.fullmatch(r"\s*0+(\.0*)?\s*", text):
        return 0
    return _parse(text, _NS_PER_UNIT, "a duration with its unit, such as 500us, 5ms or 1.5s")


def format_size(size_bytes: int, decimals: int = 1) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 1 << power:
            return f"{size_bytes / (1 << power):.{decimals}f} {unit}"
    return f"{size_bytes} B"


def format_apart(first_bytes: int, second_bytes: int) -> tuple[str, str]:
    """Formats two sizes that a message compares, as exactly as it takes to tell them apart."""
    for decimals in (1, 2, 3):
        first, second = format_size(first_bytes, decimals), format_size(second_bytes, decimals)
        # They are read back, since 1024.0 KiB is no different from 1.0 MiB.
        if first_bytes == second_bytes or parse_size_bytes(first) != parse_size_bytes(second):
            return first, second
    return f"{first_bytes} B", f"{second_bytes} B"


def format_whole_mib(size_bytes: int) -> str:
    """Formats a size for `--memory-budget` and its like, rounded up to whole MiB."""
    return f"{-(-size_bytes >> 20)}MiB"


def format_duration(duration_ns: int) -> str:
    """Writes a duration exactly, in the largest unit that divides it."""
    unit_ns = next(each for each in _DURATIONS if duration_ns % each == 0)
    return f"{duration_ns // unit_ns}{_DURATIONS[unit_ns][0]}" if duration_ns else "0"


def _parse(text: str, units: dict[str, int], expected: str) -> int:
    match = _QUANTITY.fullmatch(text.casefold())
    if match is None or match[2] not in units:
        raise ValueError(f"got {text!r}, expected {expected}")
    return int(Decimal(match[1]) * units[match[2]])
