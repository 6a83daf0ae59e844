"""The journal of events."""

import pytest

from trtserve import events
from trtserve.events import MAX_PER_KIND, Journal, Kind, record


@pytest.fixture
def journal(monkeypatch):
    monkeypatch.setattr(events, "journal", own := Journal())
    return own


def test_a_storm_of_one_kind_pushes_out_no_other(journal):
    record(Kind.RESTART, None, "the first")
    for number in range(5000):
        record(Kind.REFUSAL, f"m{number}", "refused")
    first, *rest = journal.events()
    assert first.message == "the first"
    assert [each.model for each in rest] == [f"m{x}" for x in range(5000 - MAX_PER_KIND, 5000)]
    assert len(journal.take_changed()) == MAX_PER_KIND + 1


def test_what_callers_repeat_is_counted_and_logged_once_a_minute(journal, caplog, monkeypatch):
    for now_s in (100, 101, 159, 160, 161):
        monkeypatch.setattr(events.time, "time", lambda now_s=now_s: now_s)
        record(Kind.SHEDDING, "m", "full")
    found = [(each.time, each.count, each.last_time) for each in journal.events()]
    assert found == [(100, 3, 159), (160, 2, 161)]
    assert caplog.messages == ["full", "full"]


def test_another_process_gets_each_event_once_with_its_latest_count(journal):
    other = Journal()
    for _ in range(3):
        record(Kind.REFUSAL, "m", "refused")
        other.adopt(journal.take_changed())
    assert other.events() == journal.events()
    assert [each.count for each in other.events()] == [3]
    assert journal.take_changed() == other.take_changed() == []
