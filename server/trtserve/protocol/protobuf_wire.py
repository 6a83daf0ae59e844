"""Protobuf's wire format, as far as stepping over a large field or adding one takes."""

VARINT, LENGTH_FIRST = 0, 2  # wire types
FIXED_BYTES = {1: 8, 5: 4}  # of the others


def varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
