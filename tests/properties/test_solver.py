"""The function that proposes profiles: it covers, keeps within the budget, and repeats itself."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from trtserve.profiler.checks.batching import Batching
from trtserve.profiler.measured import Measured
from trtserve.profiler.needs import ProfileSizes
from trtserve.repository.planning import Planned, add_up
from trtserve.scheduler.footprint import work_out_footprint
from trtserve.spec.profiles import Strategy
from trtserve.tuner.solver import Demand, Device, choose, propose
from trtserve.tuner.space import Costs, Space, Variable

MIB = 1 << 20
PAGE = 4096  # that the real accounting adds for a run's inputs
ROWS = Variable("batch", (("x", 0), ("mask", 0)), 1, 1, 1, None, is_rows=True)
LENGTH = Variable("length", (("x", 1), ("mask", 1)), 32, 1, 1, 512)
TEXT = Space({"x": (0, 0), "mask": (0, 0)}, (ROWS, LENGTH))
SIDES = tuple(Variable(x, (("x", i),), 32, 32, 32, None) for x, i in (("h", 2), ("w", 3)))
PICTURE = Space({"x": (0, 3, 0, 0)}, (replace(ROWS, places=(("x", 0),)), *SIDES))
TEXT_COSTS = Costs.of([(2, 20_000), (512, 8 * MIB), (1024, 28 * MIB)])
GPU = Device(16_000 * MIB, 2, 256 * MIB)


def text(traffic, **more):
    return Demand(TEXT, TEXT_COSTS, traffic, 90 * MIB, 2, 32, **more)


@st.composite
def demands(draw):
    space = draw(st.sampled_from([TEXT, PICTURE]))
    sizes = (st.integers(1, 40 if x.is_rows else 700) for x in space.variables)
    traffic = draw(
        st.dictionaries(st.tuples(*sizes), st.integers(0, 1000), min_size=1, max_size=12)
    )
    gain = draw(st.integers(1, 50))
    costs = Costs.of([(100, 4000 * gain), (10_000, 200_000 * gain)], draw(st.integers(0, 4000)))
    counts = (
        draw(st.integers(0, 200)) * MIB,
        draw(st.integers(1, 4)),
        draw(st.sampled_from([1, 32])),
    )
    return Demand(space, costs, traffic, *counts, is_pinned=draw(st.booleans()))


DEMANDS = st.lists(demands(), min_size=1, max_size=4)
DEVICES = st.builds(
    Device,
    st.integers(1, 3000).map(MIB.__mul__),
    st.integers(1, 4),
    st.sampled_from([8 * MIB, 256 * MIB]),
    takes_turns=st.booleans(),
)


def profiles_of(proposal):
    return [each.profile for each in proposal.choices]


@seeded(150)
@given(DEMANDS, DEVICES)
def test_a_shape_is_covered_unless_the_model_or_the_budget_rules_it_out(models, device):
    for limit in (device, replace(device, budget_bytes=1 << 50)):
        for model, proposal in zip(models, propose(models, limit), strict=True):
            for point in model.traffic:
                is_covered = choose(profiles_of(proposal), model.space, point) is not None
                assert is_covered or point in proposal.left_out
                assert limit is device or is_covered == model.space.allows(point)


@seeded(150)
@given(DEMANDS, DEVICES)
def test_profiles_end_at_sizes_that_run_and_have_headroom_where_there_is_room(models, device):
    for model, proposal in zip(
        models, propose(models, replace(device, budget_bytes=1 << 50)), strict=True
    ):
        variables = model.space.variables
        assert len(proposal.choices) <= 4
        for choice in proposal.choices:
            assert choice.most == tuple(map(Variable.at_most, variables, choice.most))
            assert all(
                x.min <= x.opt <= x.max for own in choice.profile.ranges.values() for x in own
            )
        for point, count in model.traffic.items():
            if count and model.space.allows(point):
                pairs = zip(variables, point, strict=True)
                more = tuple(n if x.is_rows else min(n * 5 // 4, x.most or n * 2) for x, n in pairs)
                assert choose(profiles_of(proposal), model.space, more) is not None


@seeded(200)
@given(DEMANDS, DEVICES)
def test_a_proposal_never_exceeds_the_budget_by_the_accounting_of_plan(models, device):
    planned, proposals = [], propose(models, device)
    for model, proposal in zip(models, proposals, strict=True):
        if proposal.choices:
            sizes = tuple(ProfileSizes(each.run_bytes) for each in proposal.choices)
            footprint = work_out_footprint(
                Measured(model.weights_bytes, 0, sizes, Batching(True, ""), ()),
                profiles_of(proposal),
                model.context_count,
                device.stream_count,
                switch_holds_both=True,
                frees_leases=False,
                has_slow_setup=True,
            )
            planned.append(Planned([footprint], model.is_pinned))
    if planned:
        totals = add_up(planned, device.stream_count, None, on_demand=device.takes_turns)
        assert totals.least_bytes <= device.budget_bytes + PAGE


@seeded(80)
@given(DEMANDS, DEVICES)
def test_the_same_traffic_in_any_order_gives_the_same_proposal(models, device):
    turned = [replace(x, traffic=dict(reversed(x.traffic.items()))) for x in models]
    assert propose(models, device) == propose(turned, device)


def test_common_shapes_get_a_tight_block_that_stays_and_rare_large_ones_borrow():
    (proposal,) = propose([text({(1, 16): 900, (1, 160): 100})], GPU)
    common, large = proposal.choices
    assert (common.most, common.share) == ((32, 20), 0.9)
    assert (large.most, large.share) == ((4, 208), 0.1)
    assert [x.strategy for x in profiles_of(proposal)] == ["on_profile_change", "user_managed"]


def test_shapes_that_are_alike_share_one_profile():
    (proposal,) = propose([text({(1, length): 10 for length in range(100, 120)})], GPU)
    assert [each.strategy for each in profiles_of(proposal)] == [Strategy.STATIC]


def test_many_short_rows_and_one_long_row_are_not_covered_by_their_product():
    (proposal,) = propose([text({(64, 8): 50, (1, 500): 50})], GPU)
    assert choose(profiles_of(proposal), TEXT, (64, 500)) is None
    assert not proposal.left_out


def test_the_busier_model_gets_the_one_block_that_the_budget_can_spare():
    quiet, busy = text({(1, 300): 10}), text({(1, 300): 1000})
    proposals = propose([quiet, busy], Device(260 * MIB, 2, MIB))
    assert [x.choices[0].profile.strategy for x in proposals] == ["user_managed", "static"]


def test_a_shape_too_large_for_what_the_other_models_leave_is_named_with_its_need():
    traffic = {(1, 16): 100, (8, 512): 1}
    assert not propose([text(traffic)], Device(330 * MIB, 2, MIB))[0].left_out
    proposal, _ = propose([text(traffic), text({(1, 16): 1})], Device(330 * MIB, 2, MIB))
    reason = "its run needs about 224.0 MiB, and the budget leaves 150.0 MiB"
    assert proposal.left_out == {(8, 512): reason}
