"""`choose_victims` against its rule, stated plainly and tried by brute force."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from trtserve.memory.budget import Span
from trtserve.repository.eviction import Resident, choose_victims

SIZES = st.integers(0, 8)  # small, so that exact fits are common
ORDERS = st.permutations(range(5))


@st.composite
def cases(draw):
    """As `Room` asks: the copy being replaced is never evictable, and may have gone already."""
    replaced, residents = draw(st.sampled_from([None, None, "a", "gone"])), []
    for name, used_ns in zip("abcde"[: draw(st.integers(0, 5))], draw(ORDERS), strict=False):
        kept, run, more = draw(st.tuples(SIZES, SIZES, st.just(0) | SIZES))
        is_busy, is_pinned = draw(st.booleans()), draw(st.sampled_from([False, False, True]))
        is_evictable = not is_pinned and name != replaced
        residents.append(Resident(name, kept, run, run + more, is_busy, used_ns, is_evictable))
    span = draw(st.sampled_from(Span))
    run_bytes = draw(SIZES) if span is Span.KEPT else 0
    return residents, draw(st.integers(0, 16)), draw(st.integers(0, 20)), span, run_bytes, replaced


@seeded(500)
@given(cases())
def test_victims_are_the_fewest_least_recently_used_that_make_room(case):
    residents, room_bytes, size_bytes, span, run_bytes, replaced = case
    verdict = choose_victims(
        residents, room_bytes, size_bytes, span, run_bytes=run_bytes, replaced=replaced
    )

    def free_bytes(gone):
        return room_bytes + sum(each.kept_bytes for each in gone)

    def fits(gone, headroom):
        runs = [getattr(each, headroom) for each in residents if headroom and each not in gone]
        return size_bytes + max([run_bytes, *runs]) <= free_bytes(gone)

    def can_fit(candidates, headroom):
        counts = range(len(candidates) + 1)
        return any(fits(gone, headroom) for n in counts for gone in combinations(candidates, n))

    def turn(resident):
        return resident.name != replaced, resident.is_busy, resident.used_ns

    others = [each for each in residents if each.is_evictable]
    allowed = [each for each in residents if each.is_evictable or each.name == replaced]
    if span is Span.LONG_BUILD:  # a model serves on while its successor is built
        allowed = others
    required = "run_bytes" if span is Span.KEPT else None
    if not can_fit(allowed, required):
        assert verdict.victims is None
        assert verdict.needed_bytes > verdict.free_bytes == free_bytes(allowed)
        return

    # More headroom than is required is kept, where evicting other models can give it.
    candidates, headroom = allowed, required
    if span in (Span.BUILD, Span.LONG_BUILD) and can_fit(others, "run_bytes"):
        candidates, headroom = others, "run_bytes"
    elif span is Span.KEPT and not replaced and can_fit(others, "wanted_run_bytes"):
        candidates, headroom = others, "wanted_run_bytes"

    by_name = {each.name: each for each in candidates}
    assert set(verdict.victims) <= set(by_name), "a pinned model goes"
    gone = [by_name[name] for name in verdict.victims]
    assert gone == sorted(candidates, key=turn)[: len(gone)]
    assert fits(gone, required)
    assert fits(gone, headroom)
    assert not any(fits(gone[:count], headroom) for count in range(len(gone)))
    assert size_bytes <= verdict.needed_bytes <= verdict.free_bytes == free_bytes(gone)
