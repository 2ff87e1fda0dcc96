"""Tiny envs whose every value can be worked out by hand, and ways to drive them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf

KEY = jax.random.key(0)


class Clock(jf.Env):
    """Observes `view(t)`, pays 1 a step, and shows the action that it ran."""

    leaf_fields = ("params",)

    def __init__(self, length=1000, view=None, *, truncates=False, action_spec=None):
        self.params = {"length": length}
        self.view, self.truncates = view or _as_float, truncates
        self.action_spec = jf.Box(-10, 10, ()) if action_spec is None else action_spec
        shapes = jax.eval_shape(self.view, jnp.int32(0))
        self.observation_spec = jax.tree.map(lambda x: jf.Box(shape=x.shape, dtype=x.dtype), shapes)

    def init(self, key):
        t = jnp.int32(0)
        action = jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), self.action_spec)
        return t, jf.TimeStep.start(self.view(t), info={"action": action, "opening": False})

    def step(self, key, t, action):
        ends = t + 1 >= self.params["length"]
        flags = (False, ends) if self.truncates else (ends, False)
        info = {"action": action, "opening": t == 0}
        return t + 1, jf.TimeStep.transition(self.view(t + 1), 1, *flags, info=info)


def _as_float(t):
    return t.astype(jnp.float32)


class Dice(jf.Env):
    """Every observation is a new uniform draw, and episodes end at random in both ways."""

    action_spec = jf.Box(-1, 1, (2,))

    def __init__(self, shape=(), terminate=0.15, truncate=0.15):
        self.params = {"terminate": terminate, "truncate": truncate}
        self.observation_spec = jf.Box(0, 1, shape)

    def init(self, key):
        x = self.observation_spec.sample(key)
        return x, jf.TimeStep.start(x)

    def step(self, key, state, action):
        x_key, end_key = jax.random.split(key)
        x = self.observation_spec.sample(x_key)
        a, b, reward = jax.random.uniform(end_key, (3,), jnp.float32)
        flags = a < self.params["terminate"], b < self.params["truncate"]
        return x, jf.TimeStep.transition(x, reward + action.sum(), *flags)


class Cliff(jf.Env):
    """Differentiable, and NaN in value and gradient when stepped past its end."""

    observation_spec = jf.Box(shape=())
    action_spec = jf.Box(-3, 3, ())
    leaf_fields = ("params",)

    def __init__(self, length=3, gain=0.7):
        self.params = {"length": length, "gain": gain}

    def init(self, key):
        x = jnp.asarray(self.params["gain"], jnp.float32) / 2
        return (jnp.int32(0), x), jf.TimeStep.start(x)

    def step(self, key, state, action):
        t, x = state[0] + 1, state[1]
        room = (self.params["length"] - t).astype(jnp.float32) + 0.5
        x = jnp.sin(x + action) * jnp.sqrt(room * self.params["gain"] * (1 + x**2))
        return (t, x), jf.TimeStep.transition(x, x**2, t >= self.params["length"])


class Slope(jf.Env):
    """Observes its steps, its place and its parameters. It starts at a random place."""

    observation_spec, action_spec = jf.Box(shape=(4,)), jf.Box(-9, 9, ())
    leaf_fields = ("params",)

    def __init__(self, length=2):
        self.params = {"length": length, "slope": 1.0, "wind": 0.0}

    def observe(self, state):
        values = state["t"], state["x"], self.params["slope"], self.params["wind"]
        return jnp.stack([jnp.asarray(x, jnp.float32) for x in values])

    def init(self, key):
        state = {"t": jnp.int32(0), "x": jax.random.uniform(key, (), jnp.float32)}
        return state, jf.TimeStep.start(self.observe(state))

    def step(self, key, state, action):
        state = {"t": state["t"] + 1, "x": state["x"] + action}
        ends = (state["t"] >= self.params["length"]) | (state["x"] > 5)
        return state, jf.TimeStep.transition(self.observe(state), self.params["slope"], ends)


class DrawnSlope(jf.Adapter):
    """The same behind a user's adapter, so that it takes `randomize`."""

    action_spec = Slope.action_spec

    def __init__(self, randomize):
        super().__init__("Slope", None, Slope().params, randomize)

    def reset_backend(self, key, params):
        state, start = Slope().with_params(params).init(key)
        return state, start.observation, None

    def step_backend(self, key, state, action, params):
        return Slope().with_params(params).step(key, state, action)


def windy(key, params):
    slope, wind = jax.random.uniform(key, (2,), jnp.float32, 100, 200)
    return params | {"slope": slope, "wind": wind}


def standing(key, timestep, _):
    return jnp.zeros(timestep.first.shape)


class Team(jf.Env):
    """Agent i observes 100 i + t and is paid its action. It dies at step `deaths[i]`."""

    def __init__(self, agents, *, sizes=None, actions=None, length=3, deaths=(), high=np.inf):
        self.agents, self.length, self.deaths = tuple(agents), length, dict(deaths)
        shapes = dict(zip(agents, sizes or [(2,)] * len(agents), strict=True))
        specs = {agent: jf.Box(-np.inf, high, shapes[agent]) for agent in agents}
        self.observation_spec = specs | {"world": jf.Box(shape=(3,))}
        actions = actions or [jf.Box(-9, 9, ())] * len(agents)
        self.action_spec = dict(zip(agents, actions, strict=True))

    def _observe(self, t):
        t = t.astype(jnp.float32)
        return {"world": jnp.full(3, t)} | {
            agent: jnp.full(self.observation_spec[agent].shape, 100 * i + t)
            for i, agent in enumerate(self.agents)
        }

    def init(self, key):
        info = {"agent_done": dict.fromkeys(self.agents, False)}
        reward, t = dict.fromkeys(self.agents, 0.0), jnp.int32(0)
        return t, jf.TimeStep.start(self._observe(t), reward=reward, info=info)

    def step(self, key, t, action):
        t, ends = t + 1, t + 1 >= self.length
        info = {"agent_done": {a: ends | (t >= self.deaths.get(a, 2**30)) for a in self.agents}}
        reward = {agent: action[agent].sum() for agent in self.agents}
        return t, jf.TimeStep.transition(self._observe(t), reward, False, ends, info=info)


def play(env, actions, key=KEY):
    """The timesteps for these actions, stacked along time, as NumPy arrays."""
    actions = jax.tree.map(jnp.asarray, actions, is_leaf=lambda x: isinstance(x, list))

    def run(key):
        init_key, key = jax.random.split(key)
        keys = jax.random.split(key, len(jax.tree.leaves(actions)[0]))
        state, _ = env.init(init_key)
        return jax.lax.scan(lambda state, x: env.step(x[0], state, x[1]), state, (keys, actions))[1]

    return jax.device_get(jax.jit(run)(key))


def roll(env, num_steps, key=KEY, policy=None, **options):
    return jax.jit(lambda key: jf.rollout(env, policy, key, num_steps, **options))(key)


def fails_when_run(message):
    """For a check under `jit`, whose error comes within JAX's own once a result is awaited."""
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def same(actual, expected, tolerance=0.0, equal_nan=False):
    """Asserts equal structures, shapes and values. A list in `expected` is one array."""
    expected = jax.tree.map(np.asarray, expected, is_leaf=lambda x: isinstance(x, list))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.shape(a) == b.shape, path
        np.testing.assert_allclose(
            np.asarray(a, float), b.astype(float), tolerance, tolerance, equal_nan, str(path)
        )
