import pytest

import jaxframes as jf
from tests.envs import Clock, roll, same


def recorded(*loops):
    return roll(Clock().pipe(*loops), 2)[1]


@pytest.mark.parametrize("outer", [jf.ActionChunk(3), jf.FrameSkip(3, interpolation="linear")])
def test_a_timeline_with_gaps_is_refused(outer):
    steps = recorded(jf.FrameSkip(2, substeps=True), outer)
    with pytest.raises(ValueError, match="Pass substeps=True to that one too"):
        jf.flatten_substeps(steps.batch_major())


@pytest.mark.slow
def test_nested_loops_flatten_one_level_at_a_time():
    steps = recorded(jf.FrameSkip(2, substeps=True), jf.ActionChunk(3, substeps=True))
    outer = jf.flatten_substeps(steps)
    same(outer.next_observation, [2, 4, 6, 8, 10, 12])
    same(jf.flatten_substeps(outer).next_observation, list(range(1, 13)))


def test_a_gap_further_in_is_refused_when_it_is_reached():
    loops = jf.FrameSkip(2, substeps=True), jf.FrameSkip(2), jf.FrameSkip(2, substeps=True)
    outer = jf.flatten_substeps(recorded(*loops))
    same(outer.next_observation, [4, 8, 12, 16])
    with pytest.raises(ValueError, match="only the end of each step"):
        jf.flatten_substeps(outer)


def test_a_loop_of_one_step_leaves_no_gap():
    steps = recorded(jf.FrameSkip(2, substeps=True), jf.FrameSkip(1))
    same(jf.flatten_substeps(steps).next_observation, [1, 2, 3, 4])
