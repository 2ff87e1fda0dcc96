import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Slope, roll, same, standing


def measured(timestep, state, action):
    metrics = {"height": jnp.full(2, 100, jnp.int8), "cost": jnp.bfloat16(1)}
    return timestep._replace(info={"success": state["t"] >= 2, "metrics": metrics})


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.parametrize("is_above", [False, True])
def test_entries_are_summed_over_each_episode(mode, is_above):
    stats = jf.EpisodeStats(sum_info=["success", ("metrics", "height")])
    order = [jf.AutoReset(mode=mode), stats] if is_above else [stats, jf.AutoReset(mode=mode)]
    steps = roll(Slope(3).pipe(jf.Rewrite(measured), *order), 7, policy=standing)[1]
    same(steps.info["episode_success"][steps.valid][:6], [0, 1, 2] * 2)
    same(steps.info["episode_height"][steps.done], [[300, 300]] * 2)


def test_a_dict_is_summed_whole_and_beyond_its_own_precision():
    env = Slope(300).pipe(jf.Rewrite(measured), jf.EpisodeStats(sum_info="metrics"))
    assert roll(env, 300, policy=standing)[1].info["episode_metrics"]["cost"][-1] == 300


def test_two_stand_side_by_side_under_their_prefixes():
    env = Slope().pipe(jf.EpisodeStats(), jf.Trial(2), jf.EpisodeStats(prefix="trial"))
    info = roll(env, 4, policy=standing)[1].info
    same((info["episode_return"], info["trial_length"]), ([1, 2, 1, 2], np.arange(1, 5)))


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([jf.EpisodeStats(), jf.AutoReset(), jf.EpisodeStats()], "two EpisodeStats with prefix="),
        ([jf.EpisodeStats(sum_info="sucess")], r"sum_info names \('sucess',\).*'success'"),
        ([jf.FrameSkip(2, sum_info="sucess")], r"sum_info names \('sucess',\)"),
        ([jf.EpisodeStats(sum_info=["success", "success"])], "would overwrite"),
    ],
)
def test_errors(transforms, message):
    with pytest.raises(ValueError, match=message):
        Slope().pipe(jf.Rewrite(measured), *transforms)


@pytest.mark.slow
@pytest.mark.parametrize(("reward", "total"), [(0.1, 5000), (np.inf, np.inf)])
def test_long_sums_do_not_drift(reward, total):
    env = Slope(50_000).with_params(Slope(50_000).params | {"slope": reward})
    pipe = env.pipe(jf.EpisodeStats(), jf.Trial(1), jf.AutoReset())
    info = roll(pipe, 50_000, policy=standing, record=())[0].timestep.info
    scores = jf.evaluate(env, standing, KEY, 1)
    sums = info["episode_return"], info["returns_by_episode"][0], scores.episode_return[0]
    same(sums, (total,) * 3, 2e-7)
