"""The record of what a layer does, and the rules that a pipe takes from it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.deploy.refusals import carries_over, misses_starts
from jaxframes.pipe.layer import Layer
from jaxframes.transforms.added_reset import is_same_after_a_reset
from tests import odd_transforms as odd
from tests.envs import KEY, Clock, Dice, play, roll, same
from tests.test_own_transforms import ActionCost, Push


class Until(jf.Transform):
    """Steps until the episode ends."""

    def step(self, env, key, state, action):
        inner, timestep = jax.lax.while_loop(
            lambda last: ~last[1].done,
            lambda last: env.step(key, last[0], action),
            env.step(key, state[0], action),
        )
        return (inner, None), timestep


class Greedy(jf.Transform):
    """Tries actions side by side, and climbs the gradient of the reward."""

    def step(self, env, key, state, action):
        slope = jax.grad(lambda action: env.step(key, state[0], action)[1].reward)
        return super().step(env, key, state, jax.vmap(slope)(jnp.ones(2) * action).sum())


class DrawnLength(jf.Transform):
    def init(self, env, key):
        return super().init(env.with_params({"length": jax.random.randint(key, (), 1, 9)}), key)


# Steps, restarts, draws at a start, edits the backend, and leaves a window's output alone.
RECORDS = [
    (ActionCost(), (1, False, False, False, True)),
    (Push(1), (1, False, False, True, True)),
    (jf.FrameSkip(4, max_pool=2), (4, False, False, False, False)),
    (jf.NoopReset(2), (1, False, True, False, False)),
    (odd.BlankStart(), (1, False, False, False, False)),
    (odd.Bias(), (1, False, True, False, False)),
    (odd.Join(2), (1, True, False, False, False)),
    (odd.Twice(), (2, False, False, False, False)),
    (Until(), (math.inf, False, False, False, False)),
    (Greedy(), (math.inf, False, False, False, False)),
    (DrawnLength(), (1, False, True, True, True)),
]


@pytest.mark.parametrize(("transform", "expected"), RECORDS, ids=lambda x: type(x).__name__)
def test_the_record(transform, expected):
    record = Clock().pipe(jf.FrameStack(2), transform).layers[-1].effects
    edits = record.changes_backend(record.init, record.step)
    told = record.num_steps, record.restarts, record.draws_at_start, edits, record.keeps()
    assert told == expected


def test_steps_that_are_only_tried_take_no_time():
    layers = Clock().pipe(Greedy(), odd.Twice(), Until()).layers
    assert [layer.effects.num_substeps for layer in layers[1:]] == [1, 2, math.inf]


def test_a_layer_is_traced_once():
    calls = []

    class Counted(jf.Transform):
        def step(self, env, key, state, action):
            calls.append(1)
            return super().step(env, key, state, action)

    env = Clock().pipe(jf.FrameStack(2), Counted(), jf.AutoReset())
    for _ in range(2):
        jf.Replay(env.pipe(jf.EpisodeStats()), 9)
    assert calls == [1]


def test_a_first_observation_that_is_shown_again_is_not_passed_on():
    class Stuck(jf.StepTransform):
        def start(self, env, timestep, key):
            return timestep.observation, timestep

        def on_timestep(self, env, first, timestep, action, key):
            return first, odd.showing(timestep, first)

    with pytest.raises(ValueError, match=r"Stuck\(\) comes after FrameStack"):
        roll(Clock().pipe(jf.FrameStack(2), Stuck()), 2, compact=True)


@pytest.mark.parametrize("transform", [odd.Bias(0.0, 1.0), DrawnLength()], ids=repr)
def test_cached_resets_name_a_users_layer_that_draws_at_a_start(transform):
    with pytest.raises(ValueError, match=rf"but {type(transform).__name__}.* draws anew"):
        Clock().pipe(transform, jf.EpisodeStats(), jf.AutoReset(strategy="cached"))
    assert not Clock().pipe(odd.BlankStart(), jf.OnAction(jf.Sticky(0.5))).draws_each_episode


def test_no_restart_may_clear_running_statistics():
    with pytest.raises(ValueError, match=r"Join\(2\) restarts .* before the normalizers"):
        Clock().pipe(jf.Normalize(), odd.Join(2))


def test_a_pipe_made_directly_is_checked():
    for env, transforms in [
        (Clock(), (jf.AutoReset(), jf.TimeLimit(2))),
        (Clock().pipe(jf.AutoReset()), [jf.TimeLimit(2)]),
    ]:
        with pytest.raises(ValueError, match="wrong order"):
            jf.Pipe(env, transforms)
    with pytest.raises(ValueError, match="needs continuous actions"):
        jf.Pipe(Clock(action_spec=jf.Discrete(2)), (jf.ClipAction(),))
    same(
        play(jf.Pipe(Clock(), [jf.TimeLimit(2), jf.AutoReset()]), [0.0] * 3).observation, [1, 0, 1]
    )


@pytest.mark.parametrize(
    "reset",
    [[], [jf.AutoReset(strategy="cached")], [jf.AutoReset(mode="next_step", strategy="lazy")]],
    ids=["none", "cached", "lazy"],
)
@pytest.mark.every_jax
def test_a_frozen_normalizer_may_stand_anywhere(reset):
    def pipe(scale):
        chunks = jf.FrameStack(2), jf.ActionChunk(2), *reset, jf.NormalizeReward(0.9)
        return Clock().pipe(scale, *chunks).vectorize(2, params={"length": [3, 5]})

    env = pipe(jf.freeze(jf.Normalize(), (1.0, 4.0)))
    (carry, ours), (_, theirs) = roll(env, 5), roll(pipe(jf.Scale(0.5, -0.5)), 5)
    same((ours.observation, ours.reward), (theirs.observation, theirs.reward), 1e-6)
    same(jf.get_statistics(carry)[0][:2], (1, 4))
    if not reset:
        same(jf.evaluate(env, None, KEY, 2).episode_length, [3, 5])


def test_parameters_for_each_env_can_be_put_back():
    class Moving(Dice):
        def init(self, key):
            return None, jf.TimeStep.start(jnp.ones(2) * self.params["terminate"])

    env = Moving((2,)).vectorize(2, params={"terminate": [1.0, 2.0], "truncate": 0.0})
    params = env.backend_params(env.init(KEY)[0])
    same(env.with_params(params).init(KEY)[1].observation, [[1, 1], [2, 2]])
    same(env.with_params(params | {"terminate": [3.0, 4.0]}).init(KEY)[1].observation.T[0], [3, 4])
    same(env.with_params(params | {"terminate": 3.0}).init(KEY)[1].observation, [[3, 3]] * 2)
    export = jf.to_gymnax(env)
    swapped = export.default_params.replace(env=params | {"terminate": np.float32([2, 1])})
    same(
        (export.reset(KEY)[0], export.reset(KEY, swapped)[0]), ([[1, 1], [2, 2]], [[2, 2], [1, 1]])
    )
    with pytest.raises(ValueError, match=r"params\['terminate'\] has shape \(3,\)"):
        env.with_params(params | {"terminate": np.ones(3)})


def test_fixed_parameters_hold_from_the_start():
    class Placed(jf.Adapter):
        action_spec = jf.Discrete(2)

        def reset_backend(self, key, params):
            return params["x"], params["x"], None

        def step_backend(self, key, state, action, params):
            return state, jf.TimeStep.transition(state, 0.0, True)

    env = Placed("placed", None, {"x": 0.0}, lambda key, _: {"x": jax.random.uniform(key)})
    fixed = env.pipe(jf.AutoReset()).with_params({"x": 5.0})
    state, start = fixed.init(KEY)
    same((start.observation, fixed.step(KEY, state, 0)[1].observation), (5, 5))
    same((fixed.backend_params(state), env.backend_params(state.env)), ({"x": 5},) * 2)


def after_a_reset(transform):
    return Layer(Clock().pipe(jf.AutoReset()).layers[-1], transform).effects


class Counter(jf.StepTransform):
    """Shows a count, which `update(count, timestep)` moves on."""

    def __init__(self, update):
        self.update = update

    def start(self, env, timestep, key):
        return jnp.zeros(2), timestep

    def on_timestep(self, env, count, timestep, action, key):
        count = self.update(count, timestep)
        return count, odd.showing(timestep, timestep.observation + count.sum())


@pytest.mark.parametrize(
    ("update", "misses"),
    [
        (lambda n, x: jnp.where(x.first, 0, n + 1), False),
        (lambda n, x: jnp.where(x.done, 0, n + 1), False),
        (lambda n, x: (n + 1) * (1 - x.first.astype(float)), False),
        (lambda n, x: jax.lax.cond(x.first, jnp.zeros_like, lambda n: n + 1, n), False),
        (lambda n, x: n + x.valid.astype(float), True),
        (lambda n, x: n + x.first.astype(float), True),
        (lambda n, x: jnp.where(x.truncated, 0, n + 1), True),
        (lambda n, x: jnp.where(x.valid, n + 1, 0), True),
        (lambda n, x: jnp.stack([jnp.where(x.first, 0, n[0] + 1), n[1] + 1]), True),
    ],
)
def test_only_a_choice_by_the_start_counts_as_a_restart(update, misses):
    assert misses_starts(after_a_reset(Counter(update))) == misses


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.every_jax
def test_the_built_in_layers_with_memory_are_seen_to_restart(mode):
    streams = [jf.FrameStack(2), jf.FrameStack(40), jf.Delay(40), jf.Smooth(0.5), jf.Hold(2)]
    others = [jf.EpisodeStats(), jf.PreviousAction(), jf.BlendChunks(2), jf.LastFinite()]
    others += [jf.OnAction(jf.Delay(40), jf.Smooth(0.5)), jf.OnReward(jf.Delay(1))]
    for transform in streams + others:
        layer = Clock().pipe(jf.AutoReset(mode=mode), transform).layers[-1]
        assert is_same_after_a_reset(layer.effects), transform


@pytest.mark.parametrize(("later", "carries"), [(0.25, False), (1.0, True)])
def test_a_restart_is_compared_with_init(later, carries):
    class Gain(jf.Lasting, jf.StepTransform):
        def start(self, env, timestep, key):
            return {"gain": jnp.ones(()) / 4, "zero": timestep.observation, "count": 0}, timestep

        def restart(self, env, key, own):
            inner, timestep = env.init(key)
            own = {"gain": later, "zero": timestep.observation, "count": own["count"] + 1}
            return (inner, own), timestep

        def on_action(self, env, own, action, key):
            return own, own["gain"] * action - own["zero"].astype(float)

    assert carries_over(Clock().pipe(Gain()).layers[-1].effects, [("step", "action")]) == carries


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    return ref[...]


@pytest.mark.every_jax
def test_what_cannot_be_followed_is_not_vouched_for():
    class Hidden(jf.StepTransform):
        def start(self, env, timestep, key):
            return timestep.observation, timestep

        def on_timestep(self, env, before, timestep, action, key):
            return timestep.observation, odd.showing(timestep, through_a_ref(before))

    class Unscanned(jf.StepTransform):
        def start(self, env, timestep, key):
            return self.on_timestep(env, None, timestep, None, key)

        def on_timestep(self, env, state, timestep, action, key):
            x = timestep.observation
            shifted = jax.lax.scan(lambda *_: (x, None), x + 1, length=0)[0]
            return state, odd.showing(timestep, shifted)

    assert misses_starts(after_a_reset(Hidden()))
    assert not Clock().pipe(Unscanned()).layers[-1].effects.passes("observation")
    with pytest.raises(ValueError, match=r"Hidden\(\), which passes values through a jax.Ref"):
        jf.Controller(Clock().pipe(Hidden()), lambda key, timestep, _: timestep.observation)
