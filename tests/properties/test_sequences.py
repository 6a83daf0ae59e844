"""Sequences through retries, evictions and reloads. Each answer is a hash of all chunks so far."""

import time

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.support.callers import listening
from tests.support.harness import at_once
from tests.support.properties import DEVICES, open_site, seeded
from tests.support.sequence_models import HASH, STATES, send

IDS = [1, 2, "1", "long id"]
ID, VALUE = st.sampled_from(IDS), st.integers(0, 99)
FLAGS = st.sampled_from(["", "", "", "s", "s", "e", "se"])
GAINS = st.sampled_from([3, 3, 5])


def put(site, gain):
    site.add("m", HASH.replace("{3}", f"{{{gain}}}"), sequences=STATES)


class Sequences(RuleBasedStateMachine):
    def __init__(self, site, server):
        super().__init__()
        self.site, self.server, self.gain = site, server, 3
        self.totals = {}  # of the sequences that must be open
        self.doubtful = set()  # which a reload may have ended. If not, they go on rightly.
        self.gains = {}  # that each began with
        self.reload(3)

    def check(self, sequence_id, value, flags, got):
        if "s" in flags:
            self.totals[sequence_id], self.gains[sequence_id] = 0, self.gain
            self.doubtful.discard(sequence_id)
        before = self.totals.pop(sequence_id, None)
        if not isinstance(got, tuple):
            assert before is not None, "an ended sequence went on"
            assert got == (before * self.gains[sequence_id] + value) % 100003
            if "e" not in flags:
                self.totals[sequence_id] = got
        elif before is None:
            assert (got[0], "must specify the START flag" in got[1]) == (400, True), got
        else:
            assert (sequence_id in self.doubtful, "has ended" in got[1]) == (True, True), got

    @rule(chunks=st.dictionaries(ID, st.tuples(VALUE, FLAGS), min_size=1))
    def send_at_once(self, chunks):
        chunks = [(key, *each) for key, each in chunks.items()]
        answers = at_once(lambda each: send(self.server, "m", *each), chunks)
        for each, got in zip(chunks, answers, strict=True):
            self.check(*each, got)

    @rule(sequence_id=ID, value=VALUE)
    def retry_a_refused_chunk(self, sequence_id, value):
        assert send(self.server, "m", sequence_id, "no number")[0] == 400
        self.totals.pop(sequence_id, None)
        self.check(sequence_id, value, "", send(self.server, "m", sequence_id, value))

    @rule(sequence_id=ID, value=VALUE)
    def retry_a_chunk_that_may_time_out(self, sequence_id, value):
        got = send(self.server, "m", sequence_id, value, timeout=1)
        if isinstance(got, tuple) and "timeout expired" in got[1]:
            self.totals.pop(sequence_id, None)
            got = send(self.server, "m", sequence_id, value)
        self.check(sequence_id, value, "", got)

    @rule(sequence_id=ID, value=VALUE)
    def have_the_gpu_fail_every_other_run(self, sequence_id, value):
        """The server runs the chunk again, and its state must advance only once."""
        if (gpu := self.site.gpu) and self.server.memory()["models"]:
            gpu.fail_every = 2
        got = [send(self.server, "m", sequence_id, value, each) for each in ("s", "")]
        if gpu:
            gpu.fail_every = 0
        for flags, each in zip(("s", ""), got, strict=True):
            self.check(sequence_id, value, flags, each)

    @rule()
    def evict(self):
        deadline_s = time.monotonic() + 30
        while self.server.memory()["models"]:
            assert time.monotonic() < deadline_s
            time.sleep(0.02)

    @rule(gain=GAINS)
    def reload(self, gain):
        put(self.site, gain)
        self.server.http.post("/v2/repository/models/m/load").raise_for_status()
        self.gain = gain
        self.doubtful |= set(self.totals)

    @invariant()
    def only_open_sequences_hold_bytes(self):
        for each in self.server.memory()["sequences"]:
            assert (each["open"], each["state_bytes"]) == (len(self.totals), 4 * len(self.totals))

    def teardown(self):
        for sequence_id in IDS:
            assert send(self.server, "m", sequence_id, 1, "se") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_no_chunk_is_lost_repeated_or_run_on_other_weights_unseen(device, tmp_path):
    with open_site(device, tmp_path) as site:
        put(site, 3)
        with listening(site, load="on-demand", idle_timeout="150ms") as server:
            settings = seeded(4, stateful_step_count=25, has_threads=True)
            run_state_machine_as_test(lambda: Sequences(site, server), settings=settings)
