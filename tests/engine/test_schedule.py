import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.engine.schedule import UNEVEN, Rule, Schedule, owned, routes
from shardflow.errors import UnevenError


def steps_of(rule, lengths, sight):
    """Each step, as ranks would agree on it that have read `sight` records beyond what they must."""
    left, taken, ended, steps = np.array(lengths), np.zeros(len(lengths), int), np.zeros(len(lengths), bool), []
    while True:
        visible = Schedule(rule, left, ended, taken).lookahead() + sight
        ended = ended | (left < visible)
        schedule = Schedule(rule, np.where(ended, left, visible), ended, taken)
        for run in schedule.advance(1 + sight):
            left, taken = left - run.repeat * run.takes, taken + run.repeat * run.takes
            steps += [(run.takes.tolist(), run.sizes.tolist(), routes(run))] * run.repeat
        if schedule.is_over:
            return steps


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.integers(1, 5),
    st.integers(1, 6),
    st.sampled_from(UNEVEN),
    st.booleans(),
)
def test_steps_do_not_depend_on_read_ahead_and_account_for_every_record(lengths, ranks, size, uneven, drop_last):
    rule, total = Rule(ranks, size, uneven, drop_last), sum(lengths)
    try:
        steps = steps_of(rule, lengths, 0)
    except UnevenError:
        assert total < ranks or (size == 1 and total % ranks)
        return
    assert steps == steps_of(rule, lengths, 7) == steps_of(rule, lengths, 1000)
    for takes, sizes, moves in steps:
        held = owned(np.array(takes), ranks)
        for move in (move for move in moves if not move.is_repeat):
            held[[move.sender, move.receiver]] += move.start - move.stop, move.stop - move.start
        assert held.tolist() == sizes and max(sizes) <= size
        assert min(sizes) > 0 or uneven in ("keep", "pad")
    if uneven != "drop" and not drop_last:
        assert [sum(takes[share] for takes, _, _ in steps) for share in range(len(lengths))] == lengths
    if len(lengths) == ranks:
        mine = [step for step in steps if step[1][0] or uneven == "pad"]
        assert len(mine) == rule.count(np.array(lengths), 0)
        if uneven == "balance" and not drop_last and max(lengths) - min(lengths) <= 1:
            assert not any(moves for _, _, moves in steps)
