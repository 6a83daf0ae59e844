"""Finding circles of waits, against a simulation that lets every process finish that can."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trtserve.executor.python.deadlocks import ProcessWaits, Waits, awaited_calls, find


@st.composite
def waits(draw):
    """For each model, its processes: each is idle, or has a call that is queued or running."""
    counts = draw(st.lists(st.integers(1, 2), min_size=1, max_size=4))
    processes = [(model, place) for model, count in enumerate(counts) for place in range(count)]
    calls, taken = {}, set()
    for index, process in enumerate(processes):
        # A call runs only in a process that took it after its caller had begun.
        free = [each for each in processes[index + 1 :] if each not in taken]
        calls[process] = where = draw(st.sampled_from([None, *range(len(counts)), *free]))
        taken.add(where)
    return counts, calls


def as_waits(counts, calls):
    ids = {process: number for number, process in enumerate(calls, 1)}

    def of_process(process):
        own = [ids[process]] if calls[process] is not None else []
        served = (ids[caller] for caller, where in calls.items() if where == process)
        return ProcessWaits(frozenset(own), frozenset(served))

    return [
        Waits(
            f"m{model}",
            [of_process((model, place)) for place in range(count)],
            {ids[caller]: ids[caller] for caller, where in calls.items() if where == model},
        )
        for model, count in enumerate(counts)
    ]


def stuck(calls):
    free = {process for process, where in calls.items() if where is None}
    for _ in calls:
        free |= {x for x, where in calls.items() if any(where in (y, y[0]) for y in free)}
    return calls.keys() - free


@settings(max_examples=500, deadline=None)
@given(waits())
def test_it_fails_a_call_only_while_some_are_stuck_and_so_frees_them_all(state):
    counts, calls = state
    while deadlock := find(as_waits(counts, calls)):
        caller = list(calls)[deadlock.id - 1]
        assert caller in stuck(calls)
        assert calls[caller] == deadlock.instance
        calls[caller] = None
    assert not stuck(calls)


def test_a_caller_who_only_waits_behind_a_circle_is_spared():
    assert find(as_waits([1, 1], {(0, 0): 0, (1, 0): 0})) == (0, 1, True, ["m0"])


def test_of_calls_that_blocked_processes_have_taken_the_youngest_fails():
    first = Waits("first", [ProcessWaits(frozenset({1}), frozenset({2}))], {})
    second = Waits("second", [ProcessWaits(frozenset({2}), frozenset({1}))], {})
    assert find([first, second]) == (1, 2, False, ["first", "second"])


def test_a_model_awaits_the_calls_of_those_that_it_has_called():
    first = Waits("first", [], {}, own=frozenset({1}))
    second = Waits("second", [], {7: 1}, own=frozenset({2}))
    third = Waits("third", [], {}, own=frozenset({3}), running=frozenset({2}))
    assert awaited_calls([first, second, third]) == [{1, 2, 3}, {2, 3}, {3}]
