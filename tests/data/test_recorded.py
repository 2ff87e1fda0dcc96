"""Recorded episodes: reading them, playing them back, and filling a replay."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxframes as jf
from tests.deploy.robots import Plant
from tests.deploy.test_controller import Servo
from tests.envs import KEY, Clock, roll, same
from tests.odd_transforms import Seniority
from tests.sweeps import examples
from tests.test_own_transforms import ActionCost, Motion, ToUnitRange

FIELDS = "observation", "first", "action", "reward", "terminated", "truncated", "valid"
FIELDS += "next_observation", "info"


def episode(start, steps, ending="terminations", **changes):
    flags = {name: [0] * steps for name in ("terminations", "truncations")}
    if ending:
        flags[ending][-1] = 1
    seen = [float(start + t) for t in range(steps + 1)]
    return {
        "observations": seen,
        "actions": [t % 2 for t in range(steps)],
        "rewards": seen[1:],
        **flags,
    } | changes


THREE = [episode(10, 2), episode(20, 1, "truncations"), episode(30, 3, None)]
SIZES = st.integers(2, 3)
ANYWHERE = st.one_of(
    st.builds(jf.FrameStack, SIZES, stride=st.integers(1, 2), padding=st.just("repeat") | SIZES),
    st.builds(jf.Delay, SIZES),
    st.builds(jf.Hold, SIZES),
    st.builds(Motion, SIZES),
    st.sampled_from([ActionCost(), jf.EpisodeStats(), jf.PreviousAction(), jf.Smooth(0.5)]),
)


@pytest.mark.slow
@examples(12)
@given(
    below=st.lists(ANYWHERE | st.just(Seniority()), max_size=2, unique_by=type),
    mode=st.sampled_from(["same_step", "next_step"]),
    scale=st.sampled_from([jf.Normalize(clip=3.0), jf.NormalizeReward(0.9), ToUnitRange()]),
    above=st.sampled_from([jf.FrameStack(2), jf.Delay(1), jf.OnReward(jf.Smooth(0.5))]),
)
def test_random_pipes_give_what_they_gave_live(below, mode, scale, above):
    reset = jf.AutoReset(mode=mode)
    layers = *below, reset, scale, above
    bare, live = (roll(Plant().pipe(jf.TimeLimit(6), *x), 40)[1] for x in ([reset], layers))
    played = jf.play_back(jf.from_episodes(bare.episodes()).pipe(*layers))[1]
    # Live, a same-step normalizer has also seen the start that follows the last step.
    count = len(played.valid) - (mode == "same_step")
    assert count > 30
    live = live._replace(action=np.where(live.valid[:, None], live.action, 0))  # A reset has none.
    ours, theirs = ({name: getattr(x, name) for name in FIELDS} for x in (played, live))
    same(*jax.tree.map(lambda x: x[:count], (ours, theirs)), 1e-5)


def test_order_flags_and_statistics():
    pipe = jf.from_episodes(THREE).pipe(jf.FrameStack(2))
    carry, steps = jf.play_back(pipe.pipe(jf.Normalize(keep_raw=True)))
    same(
        steps.info["raw_final_observation"],
        [[10, 11], [11, 12], [20, 21], [30, 31], [31, 32], [32, 33]],
    )
    same(
        (steps.first, steps.terminated, steps.truncated),
        ([1, 0, 1, 1, 0, 0], [0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 0, 0]),
    )
    (statistics,) = jf.get_statistics(carry)
    same((statistics.count, statistics.mean[1]), (9, 200 / 9), 1e-6)
    assert len(carry.state.transforms) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "size"), [("same_step", 2), ("next_step", 7)])
def test_a_batch_shares_the_episodes_in_order_also_when_compact(mode, size):
    data = [episode(10 * i, steps) for i, steps in enumerate([3, 1, 1, 4, 2])]
    reset = jf.AutoReset(mode=mode, strategy="cached")
    pipe = jf.from_episodes(data).pipe(reset, jf.FrameStack(2)).vectorize(size)
    steps = jf.play_back(pipe)[1]
    again = [x | {"observations": x["observations"][:, 1]} for x in steps.episodes()]
    same(tuple(again), tuple(data))
    same(
        jax.jit(lambda pipe: jf.play_back(pipe, compact=True)[1].observation[:])(pipe),
        steps.observation,
    )
    assert jf.get_statistics(jf.play_back(pipe.pipe(jf.Normalize()), record=())[0])[0].count == 16


@pytest.mark.slow
def test_lives_and_a_limit_that_cuts_nothing_are_played_back():
    lives = jf.EpisodicLife(lambda timestep: timestep.observation != 31)
    pipe = jf.from_episodes(THREE).pipe(jf.TimeLimit(3), jf.AutoReset(stagger=True), lives)
    same(jf.play_back(pipe)[1].first, [1, 0, 1, 1, 1, 0])


@pytest.mark.slow
def test_episodes_leaves_out_those_that_it_holds_only_in_part():
    env = Plant().pipe(jf.TimeLimit(3), jf.AutoReset(mode="next_step")).vectorize(2)
    steps = roll(env, 10, start=roll(env, 1)[0])[1]
    assert [len(x["rewards"]) for x in steps.episodes()] == [3] * 4 and steps.done.sum() > 4
    same(tuple(steps.batch_major().episodes()), tuple(steps.episodes()))
    same(steps.episodes()[2]["observations"], steps.observation[3:7, 1])


def test_episodes_as_people_keep_them(tmp_path):
    x = np.arange(6.0).reshape(3, 2)
    on_disk = np.memmap(tmp_path / "x", float, "w+", shape=x.shape)
    on_disk[:] = x
    forms = [
        {"b": x, "a": np.arange(3)},
        {"a": [0, 1, 2], "b": x.tolist()},
        [{"b": row, "a": i} for i, row in enumerate(x)],
        {"b": on_disk, "a": (0, 1, 2)},
        {"b": list(map(tuple, x)), "a": jnp.arange(3)},
    ]
    data = [episode(0, 2, observations=form) for form in forms]
    data[0] = types.SimpleNamespace(
        **data[0] | {"terminations": np.zeros(2), "truncations": np.zeros(2, bool)}
    )
    steps = jf.play_back(jf.from_episodes(iter(data)))[1]
    same(steps.next_observation, {"a": [1, 2] * 5, "b": np.tile(x[1:], (5, 1))})
    assert steps.observation["b"].dtype == np.float32 and steps.truncated[1]


@pytest.mark.integration
def test_a_minari_data_set_and_its_file(tmp_path, monkeypatch):
    import gymnasium
    import h5py
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector, seen = minari.DataCollector(gymnasium.make("Blackjack-v1")), []
    for seed in range(6):
        observation, done = collector.reset(seed=seed)[0], False
        while not done:
            seen.append(observation)
            observation, _, done, *_ = collector.step(int(observation[0] < 17))
    dataset = collector.create_dataset("cards-v0")
    env = jf.from_episodes(dataset)
    assert (env.action_spec, env.observation_spec[0]) == (jf.Discrete(2), jf.Discrete(32))
    same(jf.play_back(env)[1].observation, tuple(np.array(seen).T))
    with h5py.File(tmp_path / "cards-v0/data/main_data.hdf5") as file:
        same(
            jf.play_back(jf.from_episodes(file.values()))[1].observation["_index_0"],
            np.array(seen)[:, 0],
        )
        group = file["episode_0/observations"]
        first, indices = np.arange(len(group["_index_0"])) == 0, np.array([1, 0, 1])
        arrays = {name: x[:] for name, x in group.items()}
        same(*(jf.future_window(x, first, 2, indices=indices) for x in (group, arrays)))
        same(*(jf.offline_at(jf.FrameStack(2), x, first, indices) for x in (group, arrays)))


def drawn(replay, buffer):
    batch = replay.sample(buffer, KEY, 300)
    assert batch.valid.all()
    return np.unique(np.column_stack([np.reshape(x, (300, -1)) for x in batch[:7]]), axis=0)


@pytest.mark.parametrize(
    ("mode", "size", "options"),
    [
        ("same_step", None, {}),
        pytest.param("next_step", None, {"n_step": 2}, marks=pytest.mark.slow),
        pytest.param("same_step", 2, {"priority_exponent": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_filled_replay_draws_what_one_that_was_added_to_draws(mode, size, options):
    live = Plant().pipe(jf.TimeLimit(3), jf.AutoReset(mode=mode))
    layers = jf.PreviousAction(concatenate=True), jf.FrameStack(2)
    env, actions = live.pipe(*layers), np.random.default_rng(0).uniform(-1, 1, (15, 2))
    replay = jf.Replay(env, 60, min_episode_length=1, **options)
    state, timestep = env.init(KEY)
    added, data, steps = replay.init(timestep), [], []
    for key, action in zip(jax.random.split(KEY, 15), actions, strict=True):
        before, (state, timestep) = timestep, env.step(key, state, action)
        added = replay.add(added, action, timestep)
        if timestep.valid:
            steps.append(
                (
                    before.observation[-1, :3],
                    action,
                    timestep.reward,
                    timestep.terminated,
                    timestep.truncated,
                )
            )
        if steps and (timestep.done or np.array_equal(action, actions[-1])):
            seen, *rest = map(list, zip(*steps, strict=True))
            data.append(
                dict(
                    zip(
                        episode(0, 1),
                        ([*seen, timestep.final_observation[-1, :3]], *rest),
                        strict=True,
                    )
                )
            )
            steps = []
    other = jf.Replay(env.vectorize(size), 60, min_episode_length=1, **options) if size else replay
    filled = other.fill(jf.from_episodes(data).pipe(jf.AutoReset(mode=mode), *layers))
    same(drawn(other, filled), drawn(replay, added), 1e-6)


@pytest.mark.slow
def test_a_live_step_never_follows_from_a_recorded_frame():
    pipe = jf.from_episodes(THREE).pipe()
    replay = jf.Replay(pipe, 20, min_episode_length=1)
    buffer = replay.fill(pipe)
    for x in 50.0, 51.0:
        buffer = replay.add(buffer, 0, jf.TimeStep.transition(x, 0))
    batch = replay.sample(buffer, KEY, 200)
    assert set(batch.observation.tolist()) == {10, 11, 20, 30, 31, 32, 50}


@pytest.mark.slow
@pytest.mark.parametrize("with_start", [False, True])
@pytest.mark.parametrize("ending", [None, "terminations"])
def test_no_draw_joins_live_steps_to_a_recorded_episode(ending, with_start):
    pipe = jf.from_episodes([episode(30, 3, ending)]).pipe(jf.FrameStack(2))
    replay = jf.Replay(pipe, 20, n_step=2, min_episode_length=1)
    buffer = replay.fill(pipe)
    if with_start:
        buffer = replay.add(buffer, 0, jf.TimeStep.start(np.array([50.0, 50.0])))
    for x in range(51, 56):
        buffer = replay.add(buffer, 0, jf.TimeStep.transition(np.array([x - 1.0, x]), 0))

    batch = replay.sample(buffer, KEY, 200, future="final")
    recorded, live = {30, 31, 32}, {50, 51} if with_start else set()
    assert set(batch.observation[:, -1].tolist()) == recorded | live | {52, 53}
    is_live = batch.observation[:, -1:] >= 50
    same(batch.future_observation, np.where(is_live, [54, 55], [32, 33]))
    assert ((batch.next_observation >= 50) == is_live).all()

    runs = replay.sample_sequences(buffer, KEY, 200, 3)
    in_order = np.diff(runs.observation[..., -1]) == 1
    is_held = ~runs.valid[:, 1:] & (runs.observation[:, 1:, -1] == 33)
    assert (in_order | runs.first[:, 1:] | is_held).all() and runs.first[:, 1:].any() == with_start
    assert (np.ptp(runs.next_observation, axis=-1) <= 1).all()


@pytest.mark.slow
def test_a_recording_with_no_reset_takes_the_replays_mode():
    recording = jf.from_episodes(THREE)
    replay = jf.Replay(recording.pipe(jf.AutoReset(mode="next_step")), 20)
    batch = replay.sample(replay.fill(recording), KEY, 100, future="final")
    assert set(batch.future_observation.tolist()) == {12, 21, 33}


@pytest.mark.parametrize("padding", ["repeat", pytest.param(-1, marks=pytest.mark.slow)])
def test_windows_at_indices_are_those_of_the_whole(padding):
    rng = np.random.default_rng(0)
    xs, first = {"x": rng.integers(0, 99, (3, 7, 2))}, rng.random((3, 7)) < 0.3
    indices = rng.permutation(21).reshape(7, 3)

    def windows(indices):
        return jf.future_window(xs, first, 4, time_axis=1, padding=padding, indices=indices)

    whole = jax.tree.map(lambda x: x.reshape(21, *x.shape[2:])[indices], windows(None))
    same((windows(indices), jax.jit(windows)(indices)), (whole, whole))


def reading(*others, **options):
    return lambda: jf.from_episodes([THREE[0], *others], **options)


def playing(*layers):
    return lambda: jf.play_back(
        jf.from_episodes(THREE[::-1], action_spec=jf.Box(0, 1, ())).pipe(*layers)
    )


def filling(capacity, **options):
    env = jf.from_episodes(THREE)
    return lambda: jf.Replay(env, capacity, **options).fill(env)


ERRORS = {
    "holds no episodes": lambda: jf.from_episodes([]),
    "Pass a list of episodes": lambda: jf.from_episodes(THREE[0]),
    "Episode 1 has steps of the shapes.*but episode 0 has.*rewards": reading(
        episode(0, 2, rewards=None)
    ),
    r"Episode 1's rewards have the shape \(1,\)": reading(episode(0, 2, rewards=[0])),
    "Episode 1's observations .* a length of 2 or 3": reading(episode(0, 2, observations=[0])),
    "Episode 1's truncations end it at step 0": reading(episode(0, 2, truncations=[1, 0])),
    "Episode 1's terminations are .*0 or 1": reading(episode(0, 2, terminations=[0, 2])),
    "Episode 1 has steps of the shapes": reading(episode(0, 1, observations=[[0], [1]])),
    "Episode 1's observations differ from row to row": reading(
        episode(0, 1, observations=[[0], [1, 2]])
    ),
    "Episode 1's actions differ from step to step: row 1": reading(
        episode(0, 2, actions=[{"a": 0}, {"a": 1, "b": 2}])
    ),
    "pass a list if these are the steps": reading(episode(0, 2, observations=(np.ones(2),) * 3)),
    "Episode 1's observations hold .*not numbers": reading(episode(0, 1, observations=["a", "b"])),
    "Episode 1's .* no steps": reading(episode(0, 0, None)),
    "Episode 1 has 1e[+]300 in its rewards": reading(episode(0, 1, rewards=[1e300])),
    "Episode 1 has 4294967296 in its actions": reading(episode(0, 1, actions=[2**32])),
    "Episode 1 has 2 in its actions": reading(
        episode(0, 1, actions=[2]), action_spec=jf.Discrete(2)
    ),
    "observation_spec=.*but the episodes hold": reading(observation_spec=jf.Box(shape=(2,))),
    "which is no recording": lambda: jf.play_back(Plant()),
    r"ClipAction\(\), which would change the recorded actions": playing(jf.ClipAction()),
    r"FrameSkip\(2\), which would change which steps": playing(jf.FrameSkip(2)),
    r"Perturb.*which would change which steps": playing(jf.Perturb(lambda key, row: row + 1)),
    "Episode 0 has 3 steps, but the pipe changes whether it ends after 2": playing(jf.TimeLimit(2)),
    "recorded steps. Pass a capacity of at least 6": filling(5),
    "Episode 1 has only 1 steps.*min_episode_length=1": filling(6),
    r"has None where this Replay's pipe has Scale": lambda: jf.Replay(
        jf.from_episodes(THREE).pipe(jf.Scale(2.0)), 99
    ).fill(jf.from_episodes(THREE)),
    r"has Scale\(3.0\) where this Replay's pipe has Scale\(2.0\)": lambda: jf.Replay(
        jf.from_episodes(THREE).pipe(jf.Scale(2.0)), 99
    ).fill(jf.from_episodes(THREE).pipe(jf.EpisodeStats(), jf.Scale(3.0))),
    "has RescaleAction": lambda: jf.Replay(Clock().pipe(jf.RescaleAction(-1, 1)), 99).fill(
        jf.from_episodes(THREE)
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()


@pytest.mark.slow
def test_it_is_an_env_and_serves_a_controller():
    env = jf.from_episodes(roll(Plant().pipe(jf.AutoReset()), 40)[1].episodes())
    jf.testing.check_env(env)
    controller = jf.Controller(
        env.pipe(Servo(), jf.FrameStack(2)), lambda _, t, __: t.observation[0, :2]
    )
    same(controller.init(jnp.ones(3))[1], [0.7, 0.7], 1e-6)
