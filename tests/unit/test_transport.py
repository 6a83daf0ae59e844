"""The transport between processes, with both of its ends in this one."""

import array
import json
import os
import socket
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtserve.spec.tensors import DATATYPES, DTYPES
from trtserve.transport import Channel

LARGE = 100_000


def connected():
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    return [Channel(end, DTYPES) for end in ends]


@pytest.fixture
def channels():
    sender, receiver = connected()
    with closing(sender), closing(receiver):
        yield sender, receiver


def exchange(sender, receiver):
    frames, is_sent = [], False
    while True:
        is_sent = sender.flush()
        try:
            frames += receiver.receive()
        except BlockingIOError:
            if is_sent:
                return frames


def carry(sender, receiver, *arrays):
    sender.outbox.append(("m", [sender.pack("x", DATATYPES[x.dtype], x) for x in arrays]))
    (frame,) = exchange(sender, receiver)
    return [frame.tensor(entry) for entry in frame.messages[0][1]]


def block_count():
    return Path("/proc/self/maps").read_text().count("memfd:trtserve") // 2


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(DTYPES)),
            st.sampled_from([(), (0,), (3,), (2, 0, 5), (7, 3), (300, 200)]),
            st.booleans(),
        ),
        max_size=6,
    )
)
def test_any_tensors_arrive_as_they_were_and_aligned(forms):
    arrays = []
    for datatype, shape, is_transposed in forms:
        numbers = np.random.default_rng(len(arrays)).integers(0, 9, shape)
        if datatype == "BYTES":
            each = np.array([b"\0" * n for n in np.ravel(numbers)], object).reshape(shape)
        else:
            each = np.asarray(numbers, DTYPES[datatype])
        arrays.append(each.T if is_transposed else each)
    sender, receiver = connected()
    with closing(sender), closing(receiver):
        arrived = carry(sender, receiver, *arrays)
    for got, sent in zip(arrived, arrays, strict=True):
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())
        assert got.flags.aligned
        assert got.flags.writeable


def test_a_block_is_reused_only_once_the_last_view_of_it_has_gone(channels):
    sender, receiver = channels
    view = carry(sender, receiver, np.full(LARGE, 1.0))[0][5:].reshape(5, -1).T
    for value in range(2, 6):
        exchange(receiver, sender)
        assert carry(sender, receiver, np.full(LARGE, value, float))[0][0] == value
    assert (view == 1).all()
    assert block_count() == 2


def test_idle_blocks_are_freed_on_both_sides(channels):
    sender, receiver = channels
    carry(sender, receiver, np.zeros(LARGE), np.zeros(4 * LARGE))
    exchange(receiver, sender)
    for count in (2, 0):
        sender.tidy()
        exchange(sender, receiver)
        assert block_count() == count
    assert (sender.has_blocks, receiver.has_blocks) == (False, False)


def test_a_receiver_that_keeps_every_tensor_gets_the_rest_through_the_socket(channels):
    kept = [carry(*channels, np.full(LARGE, value))[0] for value in range(80)]
    assert [(each.min(), each.max()) for each in kept] == [(value, value) for value in range(80)]
    assert block_count() == 64


def raw(sender, messages, inline=b"", descriptors=()):
    text = json.dumps(messages).encode()
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    frame = struct.pack("<QQ", len(text), len(inline)) + text + inline
    sender.socket.sendmsg([frame], rights if descriptors else [])


@pytest.mark.parametrize(
    "entry",
    [
        ["x", "FP32", [3], 0, 0, 12],
        ["x", "FP32", [-1], 0, 0, 8],
        ["x", "FP32", [1], 0, -4, 4],
        ["x", "FP32", [1], 0, 6, 4],
        ["x", "FP32", [1 << 62, 4], 0, 0, 8],
        ["x", "FP32", [1], 7, 0, 4],
        ["x", "O", [1], 0, 0, 8],
        ["x", "BYTES", [1], 0, 0, 8],
        ["x", "BYTES", [1 << 40], 0, 0, 8],
    ],
)
def test_a_tensor_that_lies_outside_its_bytes_is_refused(channels, entry):
    raw(channels[0], [["m", entry]], b"\1" * 8)
    (frame,) = channels[1].receive()
    with pytest.raises((ValueError, TypeError, KeyError, struct.error)):
        frame.tensor(frame.messages[0][1])


def test_a_block_that_could_be_shrunk_is_refused(channels):
    descriptor = os.memfd_create("unsealed")
    os.ftruncate(descriptor, 4096)
    raw(channels[0], [["", [[1, True]], [], []]], descriptors=[descriptor])
    os.close(descriptor)
    with pytest.raises(ValueError, match="isn't sealed"):
        channels[1].receive()
