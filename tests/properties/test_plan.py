"""What `plan` says of a set of models, against what serving them then does."""

from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import (
    DEVICES,
    KINDS,
    MOST_ROWS,
    ROW_BYTES,
    WIDTH,
    Spec,
    gain_of,
    inputs_for,
    open_site,
    seeded,
    specs,
)
from tests.support.sized_by_values import finder, found_in, marked, write_samples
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
def test_models_are_admitted_unless_the_plan_says_no(device, tmp_path):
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
            assert (plan.fits is not False) == admits(budget_bytes) == (budget_bytes == least_bytes)

    with open_site(device, tmp_path) as site:
        if gpu := site.gpu:  # overhead is known only to within a few MiB, and this is to the byte
            gpu.granule_bytes = 1
            gpu.engine_overhead_bytes = gpu.context_overhead_bytes = 0
        check()


class Drawn(NamedTuple):
    spec: Spec
    is_finder: bool = False  # its need depends on its values
    has_samples: bool = False

    @property
    def is_known(self):
        return self.spec.kind != "open" and (self.has_samples or not self.is_finder)

    def put(self, site, name, strategy=None, **config):
        spec = self.spec._replace(strategies=(strategy.value,) * 3) if strategy else self.spec
        if self.has_samples:
            # The sample that needs most is not a profile's largest.
            arrays = [
                marked(rows, WIDTH, share)
                for least, _, most in KINDS[spec.kind] or [[1, 1, MOST_ROWS]]
                for rows, share in ((most, 0.01), (least, 1))
            ]
            config["samples"] = write_samples(site.folder / name, arrays)
        site.put(name, spec, finder(WIDTH) if self.is_finder else None, **config)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("load_width", [1, 4])
def test_what_the_plan_says_will_fit_serves_with_no_refusal(
    device, load_width, tmp_path, monkeypatch
):
    monkeypatch.setattr("trtserve.repository.pacing.load_width", lambda: load_width)
    bounded = specs(device, is_bounded=True)
    any_model = st.builds(Drawn, bounded) | st.builds(Drawn, bounded, st.just(True), st.just(True))
    unsure = st.builds(Drawn, specs(device), st.booleans(), st.booleans())
    drawn = st.tuples(st.lists(any_model, max_size=2), any_model | unsure)
    repositories = drawn.map(lambda each: dict(zip("abc", [*each[0], each[1]], strict=False)))
    # Around the least that the plan names, since that is where a wrong figure shows.
    spares = st.sampled_from([0, 0, 0, -1, 1, 3 * ROW_BYTES, 40 * ROW_BYTES])
    answers = set()

    def serve_all(models):
        traffic = [(name, rows) for rows in (MOST_ROWS, 1, 4, MOST_ROWS, 2, 7) for name in models]
        requests = []
        for number, (name, rows) in enumerate(traffic):
            is_finder, share = models[name].is_finder, 0.5 if rows == 4 else 1
            inputs = {"x": marked(rows, WIDTH, share)} if is_finder else inputs_for(number, rows)
            requests.append((name, inputs))
        for (name, inputs), answer in zip(requests, site.at_once(requests), strict=True):
            assert not isinstance(answer, Exception), answer
            if models[name].is_finder:
                assert answer.outputs["y"].shape[1] == found_in(inputs["x"])
            else:
                assert gain_of(inputs, answer.outputs) == models[name].spec.gain

    @seeded(16, has_threads=True)
    @given(repositories, PINNED, STREAMS, LOADS, spares, st.none() | spares, st.booleans())
    def check(models, pinned, streams, load, spare_bytes, pool_spare_bytes, is_faked):
        def put_all(strategy=None):
            site.put_only({})
            for name, model in models.items():
                model.put(site, name, strategy, pinned=name in pinned)

        put_all()
        settings = {"streams": streams, "load": load, "options": {"fake_next_exec": is_faked}}
        roomy = site.plan(**settings)
        settings["memory_budget"] = budget_bytes = roomy.least_bytes + spare_bytes
        is_short = spare_bytes < 0
        if pool_spare_bytes is not None and roomy.least_pool_bytes > ROW_BYTES:
            pool_bytes = min(roomy.least_pool_bytes + pool_spare_bytes, budget_bytes)
            settings["device"] = {"memory_pool_size": pool_bytes}
            is_short |= pool_spare_bytes < 0
        plan = site.plan(**settings)
        is_known = all(each.is_known for each in models.values())
        assert plan.fits is (False if is_short else True if is_known else None)
        answers.add(plan.fits)
        if plan.fits:
            site.start(**settings)
            for _ in range(2):
                serve_all(models)
            assert site.device.scheduler.memory_refusals == 0
        elif is_known:
            for strategy in plan.admitting_strategies:  # which it may recommend with "which fits"
                put_all(strategy)
                site.start(**settings)
                serve_all(models)

    with open_site(device, tmp_path) as site:
        if gpu := site.gpu:  # overhead is known only to within a few MiB, and this is to the byte
            gpu.granule_bytes = 1
            gpu.engine_overhead_bytes = gpu.context_overhead_bytes = 0
        check()
    assert True in answers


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


def test_a_context_that_has_to_be_made_again_is_not_counted_twice(tmp_path):
    """A run that lacks room for its temporaries costs its context, which has its place already."""
    spec = Spec("rising", ("on_profile_change", "static", "static"), contexts=3)
    traffic = [(x, {"x": marked(rows, WIDTH, 1)}) for rows in (8, 1, 4, 8, 2, 7) for x in "abc"]
    with open_site("double", tmp_path) as site:
        site.gpu.granule_bytes = 1
        site.gpu.engine_overhead_bytes = site.gpu.context_overhead_bytes = 0
        for name, each in zip("abc", (spec, spec, Spec("unbatched", contexts=3)), strict=True):
            Drawn(each, is_finder=True, has_samples=True).put(site, name)
        settings = {"streams": 3, "load": "on-demand", "options": {"fake_next_exec": True}}
        settings["memory_budget"] = site.plan(**settings).least_bytes
        for _ in range(4):
            answers = site.start(**settings).at_once(traffic * 2)
            assert [each for each in answers if isinstance(each, Exception)] == []
