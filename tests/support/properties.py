"""What the property tests share: tiny models to draw, and the rules that the books always keep.

The examples are seeded. PROPERTY_EFFORT=20 runs twenty times as many, and unseeded.
"""

import functools
import os
import shutil
import sys
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from tests.support.devices import Host, available
from tests.support.harness import parse_model
from trtserve.spec.profiles import Strategy

EFFORT = int(os.environ.get("PROPERTY_EFFORT", "1"))
DEVICES = ["cpu", "double"]
WIDTH = 4096
ROW_BYTES = 4 * WIDTH
MOST_ROWS = 8
# Each kind's profiles, as ranges of rows. On the double, each costs a build for each edition.
KINDS = {
    "unbatched": [[1, 1, MOST_ROWS]],
    "rising": [[1, 1, 2], [3, 4, 4], [5, 8, MOST_ROWS]],
    "falling": [[3, 8, MOST_ROWS], [1, 1, 2]],
    "open": [],
}
# How the double replaces the block of an on_profile_change context.
SWITCHES = ["new_then_free", "free_then_new", "never_shrinks", "at_enqueue"]


def seeded(examples, *, has_threads=False, **more):
    """Threads never run an example the same way twice, so such a failure isn't shrunk."""
    return settings(
        max_examples=examples * EFFORT,
        derandomize=EFFORT == 1,
        phases=[Phase.generate] if has_threads else [Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        **more,
    )


class Spec(NamedTuple):
    kind: str
    strategies: tuple[str, ...] = ("user_managed",) * 3  # one for each profile; the rest go unused
    contexts: int = 1
    graphs: bool = False
    edition: int = 0  # 1 has other weights, and more of them
    frees_leases: bool = False

    @property
    def gain(self):
        """What it multiplies by, which tells every kind and edition apart."""
        return 2 + 2 * list(KINDS).index(self.kind) + self.edition


def specs(device, *, is_bounded=False):
    """Only the CPU serves open-ended profiles, and only a GPU has graphs."""
    kinds = [kind for kind in KINDS if KINDS[kind] or (device == "cpu" and not is_bounded)]
    strategy = st.sampled_from([each.value for each in Strategy])
    return st.builds(
        Spec,
        st.sampled_from(kinds),
        strategy.map(lambda each: (each,) * 3) | st.tuples(strategy, strategy, strategy),
        st.integers(1, 3),
        st.just(False) if device == "cpu" else st.booleans(),
        st.just(0),
        st.sampled_from([False, False, True]),
    )


@functools.cache
def _graph(gain, hidden):
    model = parse_model(
        f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{h = MatMul(x, a) y = MatMul(h, b)}}"
    )
    first, spread = np.zeros((WIDTH, hidden), "f"), np.full((hidden, WIDTH), gain / hidden, "f")
    first[0] = 1
    model.graph.initializer.extend(map(numpy_helper.from_array, (first, spread), "ab"))
    return model


def inputs_for(number, rows):
    """No two rows are alike, in this request or in one with another number."""
    column = 1 + number * 256 + np.arange(rows, dtype="f")
    return {"x": np.repeat(column[:, None], WIDTH, axis=1)}


def gain_of(inputs, outputs):
    assert outputs["y"].shape == inputs["x"].shape
    (gain,) = np.unique(outputs["y"] / inputs["x"])
    return gain


class Site(Host):
    """A host that is used for one example after another, with builds and sizes already cached."""

    def put(self, name, spec, model=None, **config):
        profiles = zip(KINDS[spec.kind], spec.strategies, strict=False)
        frees_leases = spec.frees_leases and set(spec.strategies) == {"user_managed"}
        config = {
            "strategy": spec.strategies[0],
            "profiles": [{"dims": {"N": rows}, "strategy": each} for rows, each in profiles],
            "contexts": spec.contexts,
            "options": {"cuda_graphs": spec.graphs, "force_dynamic_alloc": frees_leases},
            "batching": {"enabled": False} if spec.kind == "unbatched" else {},
        } | config
        return self.add(name, model or _graph(spec.gain, 1 + 3 * spec.edition), **config)

    def put_only(self, specs, pinned=()):
        self.close()
        for folder in self.folder.iterdir():
            shutil.rmtree(folder)
        for name, spec in specs.items():
            self.put(name, spec, pinned=name in pinned)

    def plan(self, streams, graphs=64, **settings):
        (plan,) = self.plans(streams, graphs, **settings)
        return plan

    @property
    def gpu(self):
        """The double, or None on the CPU."""
        return None if self._settings["device"] == "cpu" else sys.modules["fake_gpu"].gpu


@contextmanager
def open_site(device, folder):
    cache_dir = os.environ["TRTSERVE_CACHE_DIR"]
    with available(device) as flag, closing(Site(folder, flag, cache_dir)) as site:
        if site.gpu:
            site.gpu.noise = False  # rows are told apart by more digits than TF32 has
        yield site


def check_books(budget, memory, models):
    """The rules of the ledger, at an instant when no other thread writes in it."""
    device, pools = budget.ledger.device, [memory.pool.account, memory.buffers.account]
    assert device.committed.mark <= budget.limit_bytes
    assert device.committed.now == sum(
        each.committed.now for each in [*pools, *(model.account for model in models)]
    )
    accounts = [device, *pools]
    for model in models:
        accounts += [model.account, *model.profile_accounts]
        profiles_bytes = sum(each.committed.now for each in model.profile_accounts)
        own_bytes = model.footprint.weights_bytes + model.footprint.overhead_bytes
        assert model.account.committed.now == own_bytes + profiles_bytes
    for account, statement in budget.ledger.statements(accounts):
        figures = statement.figures
        assert 0 <= figures.requested_bytes <= figures.committed_bytes
        assert figures.committed_bytes == sum(statement.by_kind.values())
        assert min(statement.by_kind.values()) >= 0
        assert figures.peak_requested_bytes <= figures.peak_committed_bytes
        assert figures.persisting_requested_bytes <= figures.peak_requested_bytes
        assert figures.persisting_requested_bytes <= figures.persisting_committed_bytes
        if account not in pools:  # whose current figure leaves out what is lent
            assert figures.persisting_committed_bytes <= figures.peak_committed_bytes


def check_admitted(budget, models):
    """What persists, and the largest single run of any loaded model, fit the budget."""
    run_bytes = max((model.footprint.run_bytes for model in models), default=0)
    assert sum(model.footprint.kept_bytes for model in models) + run_bytes <= budget.limit_bytes
    return run_bytes


def check_headroom(budget, memory, models):
    """That run also fits beside what the ledger shows, while nothing is loading or leaving."""
    assert check_admitted(budget, models) <= memory.room_bytes()
