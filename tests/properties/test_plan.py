"""What `plan` says of a set of models, against what serving them then does."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import (
    DEVICES,
    MOST_ROWS,
    ROW_BYTES,
    Spec,
    gain_of,
    inputs_for,
    open_site,
    seeded,
    specs,
)
from trtserve.errors import OutOfMemoryError

STREAMS = st.integers(1, 3)
LOADS = st.sampled_from(["all", "on-demand"])
PINNED = st.sets(st.sampled_from("abc"))


def named_specs(device, **options):
    lists = st.lists(specs(device, **options), min_size=1, max_size=3)
    return lists.map(lambda drawn: dict(zip("abc", drawn, strict=False)))


def serve(site, models, traffic):
    requests = [(name, inputs_for(number, rows)) for number, (name, rows) in enumerate(traffic)]
    for (name, inputs), answer in zip(requests, site.at_once(requests), strict=True):
        assert not isinstance(answer, Exception), answer
        assert gain_of(inputs, answer.outputs) == models[name].gain


@pytest.mark.parametrize("device", DEVICES)
def test_models_are_admitted_exactly_when_the_plan_fits(device, tmp_path):
    @seeded(12)
    @given(named_specs(device), PINNED, STREAMS, LOADS)
    def check(models, pinned, streams, load):
        def admits(budget_bytes):
            try:
                site.start(streams, load=load, memory_budget=budget_bytes)
                # The pinned ones first, so that each of the others has to fit beside them.
                for name in sorted(models, key=lambda name: name not in pinned):
                    site.repository.load(name).result()
            except OutOfMemoryError:
                return False
            bounded = [name for name, spec in models.items() if spec.kind != "open"]
            serve(site, models, [(name, rows) for rows in (MOST_ROWS, 1, 4) for name in bounded])
            return True

        site.put_only(models, pinned)
        least_bytes = site.plan(streams, load=load).least_bytes
        for budget_bytes in (least_bytes - 1, least_bytes):
            site.close()
            plan = site.plan(streams, load=load, memory_budget=budget_bytes)
            assert plan.fits == admits(budget_bytes) == (budget_bytes == least_bytes)

    with open_site(device, tmp_path) as site:
        if gpu := site.gpu:  # overhead is known only to within a few MiB, and this is to the byte
            gpu.granule_bytes = 1
            gpu.engine_overhead_bytes = gpu.context_overhead_bytes = 0
        check()


@pytest.mark.parametrize("device", DEVICES)
def test_serving_never_peaks_above_the_total_of_the_plan(device, tmp_path, monkeypatch):
    monkeypatch.setattr("trtserve.repository.pacing.load_width", lambda: 1)
    bursts = st.lists(st.lists(st.integers(1, MOST_ROWS), min_size=1, max_size=6), max_size=4)

    @seeded(12, has_threads=True)
    @given(named_specs(device, is_bounded=True), STREAMS, LOADS, st.sampled_from([999, 10]), bursts)
    def check(models, streams, load, spare_rows, bursts):
        site.put_only(models)
        budget_bytes = site.plan(streams, load=load).least_bytes + spare_rows * ROW_BYTES
        settings = {"streams": streams, "graphs": 2, "load": load, "memory_budget": budget_bytes}
        plan = site.plan(**settings)
        site.start(**settings)
        for sizes in [*bursts, [MOST_ROWS] * 2 * streams, *bursts]:
            serve(site, models, [(name, rows) for rows in sizes for name in models])
        assert site.device.budget.ledger.device.committed.mark <= plan.total_bytes <= budget_bytes

    with open_site(device, tmp_path) as site:
        check()


def test_a_context_that_starts_on_another_profile_loads_in_the_least_budget(tmp_path):
    models = {
        "a": Spec("unbatched"),
        "b": Spec("rising", ("static", "on_profile_change", "static")),
    }
    with open_site("double", tmp_path) as site:
        site.put_only(models)
        site.start(1, memory_budget=site.plan(1).least_bytes)
        serve(site, models, [("a", MOST_ROWS), ("b", 4)])


@pytest.mark.parametrize(("kind", "sizes"), [("unbatched", [1]), ("rising", [2, 7])])
def test_a_block_that_comes_with_the_first_run_fits_in_the_least_budget(kind, sizes, tmp_path):
    models = {"a": Spec(kind, ("on_profile_change",) * 3)}
    with open_site("double", tmp_path) as site:
        site.put_only(models)
        site.gpu.switch = "at_enqueue"
        site.start(1, memory_budget=site.plan(1).least_bytes)
        for rows in sizes:
            serve(site, models, [("a", rows)])
