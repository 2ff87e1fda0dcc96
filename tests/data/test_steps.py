"""Flat arrays, episodes with no final observation, and infos and masks both ways."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.data.test_recorded import episode
from tests.envs import KEY, Clock, roll, same

SEEN, ACTIONS = np.arange(9.0), np.arange(9) % 2
TERMINALS, TIMEOUTS = np.isin(SEEN, 2), np.isin(SEEN, (4, 5))


def played(env):
    return jax.device_get(jf.play_back(env, record=[*jf.Trajectory.leaf_fields][:-1])[1])


def test_only_a_termination_keeps_a_last_row_that_has_no_successor():
    flags = {"terminations": TERMINALS, "truncations": 1.0 * TIMEOUTS[:, None]}
    flags["last_row"] = "observation"
    steps = played(jf.from_steps(SEEN, ACTIONS, rewards=SEEN, infos={"t": SEEN}, **flags))
    same((steps.observation, steps.reward, steps.info["t"]), ([0, 1, 2, 3, 6, 7],) * 3)
    same(steps.next_observation, [1, 2, 2, 4, 7, 8])
    same((steps.terminated, steps.truncated), ([0, 0, 1, 0, 0, 0], [0, 0, 0, 1, 0, 0]))
    fields = SEEN, ACTIONS, SEEN, TERMINALS, TIMEOUTS, SEEN
    parts = zip(*(np.split(x, [3, 5, 6]) for x in fields), strict=True)
    episodes = [dict(zip(episode(0, 1), x, strict=False)) | {"infos": {"t": x[5]}} for x in parts]
    same(played(jf.from_episodes(episodes, last_row="observation")), steps)


def test_a_last_row_is_kept_as_a_step_on_request():
    flags = {"terminations": TERMINALS, "truncations": TIMEOUTS}
    steps = played(jf.from_steps(SEEN, ACTIONS, rewards=SEEN[:, None], **flags, last_row="step"))
    same((steps.observation, steps.reward, steps.action), (SEEN, SEEN, ACTIONS))
    same(steps.next_observation, [1, 2, 2, 4, 4, 5, 7, 8, 8])
    same((steps.terminated, steps.truncated), (TERMINALS, TIMEOUTS))


def test_demonstrations_get_the_defaults_of_flat_arrays():
    demonstrations = [{"observations": SEEN[at], "actions": ACTIONS[at]} for at in np.s_[:4, 4:]]
    flat = jf.from_steps(SEEN, ACTIONS, episode_index=SEEN > 3)
    same(played(jf.from_episodes(demonstrations)), played(flat))


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_no_chunk_reaches_into_the_steps_of_an_env_that_has_run_out(size):
    labels = np.repeat([0, 1, 2], [2, 1, 6])
    env = jf.from_steps(SEEN, 1 + SEEN, episode_index=labels, last_row="step").vectorize(size)
    steps = jf.play_back(env, compact=True)[1].batch_major()
    chunks, padded = jf.future_window(steps.action, steps.first, 3, time_axis=1)
    ahead, lasts = SEEN[:, None] + np.arange(3), np.array([1, 2, 8])[labels, None]
    same((chunks[steps.valid], padded[steps.valid]), (1 + np.minimum(ahead, lasts), ahead > lasts))
    assert not steps.valid.all() and (steps.first & steps.valid).sum() == 3


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_replay_takes_every_step_of_a_playback_with_idle_envs(mode):
    data = [episode(10, 1, "truncations"), episode(20, 4), episode(30, 2, None)]
    env = jf.from_episodes(data).pipe(jf.AutoReset(mode=mode), jf.FrameStack(2)).vectorize(3)
    (carry, steps), replay = jf.play_back(env), jf.Replay(env, 99, min_episode_length=1)
    buffer = replay.extend(replay.init(env.init(KEY)[1]), steps, carry.timestep)
    batch = replay.sample(buffer, KEY, 300)
    assert set(batch.observation[:, 1].tolist()) == {10, 20, 21, 22, 23, 30, 31}
    same(batch.next_observation, np.asarray(batch.observation)[:, 1:] + np.arange(2))


def test_servo_targets_are_not_made_one_hot():
    given = {"observations": SEEN[:, None], "actions": 500 * np.arange(9), "truncations": TIMEOUTS}
    with pytest.raises(ValueError, match=r"amounts, or 3501 or more choices\. Pass action_spec="):
        jf.from_steps(**given).pipe(jf.PreviousAction())
    env = jf.from_steps(**given, action_spec=jf.Box(0, 4095, (), int))
    assert env.pipe(jf.PreviousAction(concatenate=True)).observation_spec.shape == (2,)


def test_successors_keep_every_row_and_the_arrays_are_copied():
    seen, labels = SEEN.astype("float32"), list("bbbaacccc")
    successors = seen + 1 + 10 * np.isin(SEEN, (2, 4, 8))
    env = jf.from_steps(seen, ACTIONS, episode_index=labels, next_observations=successors)
    seen[:] = 0
    steps = played(env)
    same((steps.observation, steps.next_observation, steps.reward), (SEEN, successors, 0 * SEEN))
    same(steps.truncated, np.isin(SEEN, (2, 4, 8)))


def test_a_reader_may_reuse_its_arrays():
    def read(shared):
        for i in range(3):
            shared["observations"][:] = 10 * i + np.arange(3)
            yield shared

    env = jf.from_episodes(read(episode(0, 2, observations=np.zeros(3))))
    same(played(env).observation, [0, 1, 10, 11, 20, 21])


@pytest.mark.slow
def test_an_open_episode_gains_no_step_as_an_env():
    same(tuple(jf.evaluate(jf.from_episodes([episode(0, 3, None)]), None, KEY, 1)), ([6], [3]))


def test_records_tuples_and_ragged_infos():
    rows = np.array([(0, 0.5), (1, 1.5), (2, 2.5)], [("a", "i4"), ("b", "f8")])
    infos = [{"name": "x", "a": {"b": 1}}, {"a": {"b": 2}, "won": True}]
    data = episode(0, 2, observations=np.ma.array(rows), actions=[(1, 0.5), (0, 1.5)], infos=infos)
    spec = jf.Discrete(2), jf.Box(0, 2, ())
    steps = played(jf.from_episodes([data, data | {"infos": None}], action_spec=spec))
    same(steps.observation, {"a": [0, 1] * 2, "b": [0.5, 1.5] * 2})
    same(steps.action, ([1, 0] * 2, [0.5, 1.5] * 2))
    same(steps.info, {"a": {"b": [1, 2, 0, 0]}, "won": [0, 1, 0, 0]})


def only_one(timestep, t, action):
    return timestep._replace(action_mask=jnp.arange(4) == t)


@pytest.mark.slow
@pytest.mark.third_party
@pytest.mark.parametrize(
    "reset", [{"mode": "next_step"}, {"final_mask": True}, {}], ids=["next", "final", "lost"]
)
def test_infos_and_masks_come_back_from_a_rollout(reset):
    env = Clock(2, truncates=True, action_spec=jf.Discrete(4)).pipe(jf.Rewrite(only_one))
    live = roll(env.pipe(jf.AutoReset(**reset)), 6, record=jf.Trajectory.leaf_fields)[1]
    recorded = jf.from_episodes(live.episodes())
    steps, count = played(recorded), int(live.valid.sum())
    same(steps.action_mask, live.action_mask[live.valid])
    same(steps.info, {name: live.info[name][live.valid] for name in ("action", "opening")})
    replay = jf.Replay(recorded, 99, action_masks=True)
    if not reset:
        with pytest.raises(ValueError, match="lacks the masks of final observations"):
            replay.fill(recorded)
        return
    batch = replay.sample(replay.fill(recorded), KEY, 99)
    assert len(np.unique(batch.index)) == count and recorded.action_spec == jf.Discrete(4)
    same(batch.next_action_mask, np.eye(4)[batch.next_observation.astype(int)])


def flat(**changes):
    given = {"observations": SEEN, "actions": ACTIONS, "terminations": TERMINALS}
    return lambda: jf.from_steps(**given | changes)


def one(**changes):
    return lambda: jf.from_episodes([episode(0, 2, **changes)])


JPEG = np.tile(np.frombuffer(b"\xff\xd8\xff" + bytes(200), np.uint8), (3, 1))
ERRORS = {
    "Nothing marks where episodes end": flat(terminations=None),
    r"actions\['a'\] has 8 rows.* lacks row 8": flat(actions={"a": ACTIONS[1:]}),
    r"infos\['a'\] has 2 rows": flat(infos={"a": [1, 2]}),
    "truncations are 0.5 in row 1": flat(truncations=SEEN / 2),
    "terminations are nan in row 0": flat(terminations=SEEN * np.nan),
    "comes back to episode 0 in row 6": flat(episode_index=SEEN.astype(int) // 3 % 2),
    "episode_index is NaN in row 0": flat(episode_index=SEEN * np.nan),
    "terminations ends an episode in row 2, but": flat(episode_index=SEEN // 4),
    "next_observations in row 0 is not the next row's": flat(next_observations=SEEN + 2),
    "No episode has a step": flat(terminations=None, episode_index=SEEN),
    "no mask of the actions": flat(
        infos={"action_mask": np.ones((9, 3))}, action_spec=jf.Discrete(2)
    ),
    r"has 1099511627776 in its infos\['clock'\]": flat(infos={"clock": [2**40] * 9}),
    "Episode 1 has the reward 8.0 in its last row.*last_row='step'": flat(rewards=SEEN),
    "Episode 0 has the reward 2.0 in its last row": one(
        observations=[0, 1], terminations=[0, 0], rewards={"a": [0, 2.0]}
    ),
    "last_row='first' is unknown": flat(last_row="first"),
    "episode_index is NaN in row 2": flat(episode_index=["a", "a", None, *"bbbbbb"]),
    "has no 'rewards'. Pass its 'reward' under that name": one(rewards=None, reward=[0, 1]),
    "has no 'terminations'. Pass its 'dones'": one(terminations=None, dones=[0, 1]),
    "has no 'observations'. Pass its 'obs'": one(observations=None, obs=[0, 1, 2]),
    "rewards hold masked in row 3": flat(rewards=np.ma.masked_equal(SEEN, 3)),
    "terminations are the one value True": one(terminations=True),
    "hold JPEG files": one(observations=JPEG),
    r"infos\['a'\] have the shape \(5,\)": one(infos={"a": np.zeros(5)}),
    "to from_steps": lambda: jf.from_episodes({"terminals": TERMINALS}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
