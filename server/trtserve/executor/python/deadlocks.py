"""Works out who waits for whom among Python models that call each other. It only decides.

Every request that a call gives rise to, such as an ensemble's step, carries that call's id.
"""

from collections.abc import Sequence
from typing import NamedTuple


class ProcessWaits(NamedTuple):
    blocking: frozenset[int]  # its own calls that keep it from taking a batch
    serving: frozenset[int]  # others' calls, which it can't answer before those have ended


class Waits(NamedTuple):
    """One instance, by the ids of calls."""

    model: str
    processes: Sequence[ProcessWaits]
    queued: dict[int, int]  # by request: its call
    own: frozenset[int] = frozenset()  # all that it has made
    running: frozenset[int] = frozenset()  # all that it is answering


class Deadlock(NamedTuple):
    """A circle of waits, which failing one queued request breaks, or else one call."""

    instance: int  # the index of the one in which that request waits, or that has made that call
    id: int
    is_queued: bool
    models: list[str]


def find(instances: Sequence[Waits]) -> Deadlock | None:
    """Finds a circle in which no process can go on, and chooses its youngest request."""
    stuck = {
        (index, place): process
        for index, instance in enumerate(instances)
        for place, process in enumerate(instance.processes)
        if process.blocking
    }
    # First away with those that can go on, and then with those that only wait behind the circle.
    for is_pruning in (False, True):
        while stuck:
            full = [
                index
                for index, each in enumerate(instances)
                if all((index, place) in stuck for place in range(len(each.processes)))
            ]
            needs = {key: set(process.serving) for key, process in stuck.items()}
            for (index, _), own in needs.items():
                own.update(instances[index].queued.values() if index in full else ())
            if is_pruning:
                blocking = {x for process in stuck.values() for x in process.blocking}
                kept = {key: x for key, x in stuck.items() if needs[key] & blocking}
            else:
                unanswered = {x for own in needs.values() for x in own}
                kept = {key: x for key, x in stuck.items() if x.blocking & unanswered}
            if len(kept) == len(stuck):
                break
            stuck = kept
    if not stuck:
        return None
    queued = [
        (request_id, index)
        for index in full
        for request_id, call_id in instances[index].queued.items()
        if call_id in blocking
    ]
    # With none queued, processes have taken each other's calls, and then blocked their loops.
    served = {x for process in stuck.values() for x in process.serving}
    running = [(x, index) for (index, _), own in stuck.items() for x in own.blocking & served]
    if not (queued or running):
        return None
    number, index = max(queued or running)
    models = sorted({instances[each].model for each, _ in stuck})
    return Deadlock(index, number, bool(queued), models)


def awaited_calls(instances: Sequence[Waits]) -> list[frozenset[int]]:
    """Returns, for each instance, its own calls and all those that these may be waiting for."""
    callers = [(x.own, x.running.union(x.queued.values())) for x in instances if x.own]
    found = []
    for instance in instances:
        awaited, before = instance.own, frozenset[int]()
        while awaited != before:
            before = awaited
            awaited = awaited.union(*(own for own, served in callers if served & before))
        found.append(awaited)
    return found
