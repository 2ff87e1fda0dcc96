"""Random pipes of every exported transform, and of a user's own of each base class.

Each piece takes and gives one float array as its observation, and two floats as its action. Random
ones have only one outcome, so that runs with other keys can be compared.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxframes as jf
from tests import odd_transforms as odd
from tests.test_own_transforms import Double, DoubledStack

X0 = np.float32([0.3, -0.2])


def moved(xp, x, command):
    return 0.7 * x + xp.sin(x[::-1] + command)


class Track(jf.Env):
    """The same in every episode. `x` sums up all commands, and idle steps pay nothing."""

    observation_spec, action_spec = jf.Box(shape=(2,)), jf.Box(-2, 2, (2,))

    def __init__(self, length):
        self.length, self.params = length, {"pay": 1.0}

    def init(self, key):
        state = {"t": 0, "x": jnp.asarray(X0), "tip": 0.0}
        return state, jf.TimeStep.start(X0, info={"t": 0})

    def step(self, key, state, action):
        t, x = state["t"] + 1, moved(jnp, state["x"], action)
        reward = jnp.where((action == 0).all(), 0, self.params["pay"] * t + state["tip"])
        timestep = jf.TimeStep.transition(x, reward, False, t >= self.length, info={"t": t})
        return state | {"t": t, "x": x}, timestep


class Duel(Track):
    """A rival moves first, and after each step. Its moves only tax the player."""

    def init(self, key):
        state, info = super().init(key)[0], {"t": 0, "player": 1}
        return state | {"player": 1}, jf.TimeStep.start(X0, reward=jnp.zeros(2), info=info)

    def step(self, key, state, action):
        new, timestep = super().step(key, state, action)
        is_own = state["player"] == 0
        new = jax.tree.map(lambda a, b: jnp.where(is_own, a, b), new, state)
        new["player"], paid = 1 - state["player"], jnp.where(is_own, timestep.reward, -action[0])
        flags, info = (False, timestep.done & is_own), {"t": new["t"], "player": new["player"]}
        return new, jf.TimeStep.transition(new["x"], jnp.stack([paid, -paid]), *flags, info=info)


def rival(key, timestep, num_moves):
    return jf.PolicyOutput(jnp.full(2, 0.25) * num_moves, policy_state=num_moves + 1)


class Motion(jf.Window):
    lags, padding = (0, 2), "repeat"

    def combine(self, window):
        return jnp.stack([window[0], window[0] - window[1]])

    def newest(self, output):
        return output[0]


class ByPeak(jf.Normalizer):
    def empty(self, shape, dtype):
        return jnp.zeros((), dtype)

    def update(self, peak, samples, pool):
        return jnp.maximum(peak, pool.max(abs(samples)).max())

    def apply(self, peak, x):
        return x / peak


class RewardByPeak(jf.Pooled, jf.StepTransform):
    empty, update, apply = ByPeak.empty, ByPeak.update, ByPeak.apply

    def start(self, env, timestep, key):
        return self.start_statistics(timestep.reward), timestep

    def on_timestep(self, env, state, timestep, action, key):
        state = self.add_samples(state, [timestep.reward], [timestep.valid])
        return state, timestep._replace(reward=self.apply_statistics(state, timestep.reward))


class AsAgents(jf.StepTransform):
    """Two agents, of which the first acts and the second is out for the env's second step."""

    def attributes(self, env):
        return {"agents": ("a_0", "a_1")}

    def observation_spec(self, env):
        return dict.fromkeys(("a_0", "a_1"), env.observation_spec)

    def action_spec(self, env):
        return dict.fromkeys(("a_0", "a_1"), env.action_spec)

    def on_action(self, env, state, action, key):
        return state, action["a_0"]

    def start(self, env, timestep, key):
        fields = {x: getattr(timestep, x) for x in ("observation", "final_observation", "reward")}
        both = {name: {"a_0": x, "a_1": x} for name, x in fields.items()}
        flags = {"a_0": timestep.done, "a_1": timestep.done | (timestep.info["t"] == 2)}
        return None, timestep._replace(**both, info=timestep.info | {"agent_done": flags})

    def on_timestep(self, env, state, timestep, action, key):
        return self.start(env, timestep, key)


class AsOne(AsAgents):
    def attributes(self, env):
        return {"agents": None, "groups": None, "grouped_entries": frozenset()}

    def observation_spec(self, env):
        return jf.Box(shape=(2,))

    def action_spec(self, env):
        return Track.action_spec

    def on_action(self, env, state, action, key):
        return state, jax.tree.map(lambda x: jnp.broadcast_to(action, x.shape), env.action_spec)

    def start(self, env, timestep, key):
        info = {name: x for name, x in timestep.info.items() if name != "agent_done"}
        return None, timestep._replace(
            observation=squeezed(timestep.observation),
            final_observation=squeezed(timestep.final_observation),
            reward=sum(x.sum() for x in jax.tree.leaves(timestep.reward)),
            info=info,
        )


def squeezed(tree):
    x = jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])
    return np.random.default_rng(1).normal(0, 0.3, (2, len(x))).astype("f") @ x


def squeeze():
    return jf.Map(squeezed, leafwise=False)


def pixels():
    image = jf.Map(lambda x: x[:, None, None] * jnp.arange(9.0).reshape(1, 3, 3) / 9)
    edits = jf.Crop(0, 1, 2, 2), jf.Resize(3), jf.MoveAxis(), jf.Grayscale(axis=0)
    return [squeeze(), image, *edits]


def team(*transforms):
    return [squeeze(), AsAgents(), *transforms, AsOne()]


def in_chunks(transform):
    both = jf.Map(lambda action: jnp.stack([action, action / 2]))
    return [transform, jf.OnAction(both, spec=Track.action_spec)]


def frozen_normalize():
    return [squeeze(), jf.freeze(jf.Normalize(), (np.float32([0.5, 0]), np.float32([4, 1])))]


def in_turn(key, level, last):
    return (level + 1) % 3


def bank():
    states = {"t": np.zeros(3, int), "x": np.stack([X0] * 3), "tip": [0.0, 10, 20]}
    return jf.Levels(states=states, observe=lambda state: state["x"], advance=in_turn)


STREAMS = [
    lambda: jf.FrameStack(2),
    lambda: jf.FrameStack(3, padding="zeros"),
    lambda: jf.FrameStack(17),  # Large enough for a ring.
    lambda: odd.MyDelay(1),
    lambda: odd.Negated(2),
    lambda: DoubledStack(2),
    lambda: jf.Scale(3.0, 0.5),
    lambda: jf.Smooth(0.5),
    Double,
    Motion,
    lambda: jf.Delay((1, 1)),
    lambda: jf.Hold(2),
    lambda: jf.Interpolate(2),
    lambda: jf.Chain(jf.Clip(-1, 1), jf.LastFinite(), jf.Cast("float32"), jf.Flatten()),
    lambda: jf.SimOnly(jf.Noise(0.0)),
    lambda: [jf.Map(lambda x: {"x": x}), jf.OnEntry("x", jf.FrameStack(2), out="xs"), squeeze()],
    lambda: [
        squeeze(),
        jf.Map(lambda x: (x > 0).astype(int), spec=jf.Discrete(2, (2,))),
        jf.OneHot(),
    ],
    pixels,
    frozen_normalize,
    lambda: jf.freeze(ByPeak(), 2.0),
]
ANYWHERE = [
    odd.BlankStart,
    odd.Bias,
    odd.Calibrated,
    odd.Progress,
    lambda: jf.OnAction(jf.Smooth(0.5)),
    lambda: jf.OnAction(jf.SimOnly(jf.Sticky(0.0)), jf.Delay(1)),
    lambda: jf.OnReward(jf.Scale(2.0)),
    lambda: jf.freeze(jf.NormalizeReward(0.9), (0.0, 4.0)),
    lambda: jf.freeze(RewardByPeak(), 4.0),
    jf.ClipAction,
    lambda: [jf.RescaleAction(-4, 4), jf.OnAction(spec=Track.action_spec)],
    lambda: [jf.PreviousAction(), squeeze()],
    lambda: in_chunks(jf.BlendChunks(2)),
    lambda: jf.EpisodeStats(sum_info="t", prefix="own"),
    lambda: jf.Perturb(lambda key, state: state | {"tip": state["tip"] + 1}, every=2),
    lambda: team(jf.ZeroDeadAgents(), jf.AgentIndicator()),
    lambda: team(jf.PadAgents(), jf.GroupAgents(), jf.FrameStack(2)),
]
TIMING = [
    odd.with_critic,
    odd.Twice,
    odd.Seniority,
    lambda: jf.FrameSkip(2),
    lambda: jf.FrameSkip(2, interpolation="linear", substeps=True),
    lambda: in_chunks(jf.ActionChunk(2)),
    lambda: jf.TimeLimit(20),
]
JOINS = [lambda: odd.Join(2), lambda: odd.Join(3, wipes=True), lambda: jf.Trial(2)]
STARTS = [
    odd.WarmUp,
    lambda: jf.NoopReset(1),
    lambda: jf.StartFrom(lambda key, state: state | {"x": -state["x"]}, observe=lambda s: s["x"]),
]
LEVELS = [
    lambda: jf.Levels({"pay": [2, 3, 5]}, advance=in_turn),
    lambda: jf.Levels(seeds=3, weights=[1, 2, 3]),
    bank,
]
AFTER_RESET = [lambda: jf.EpisodicLife(lambda timestep: timestep.info["t"] < 2)]
GAMES = [lambda: jf.Opponent(rival, policy_state=1.0)]


def flat(pieces):
    return [one for x in pieces for one in (x if isinstance(x, list) else [x])]


def every_transform():
    makers = [*STREAMS, *ANYWHERE, *TIMING, *JOINS, *STARTS, *LEVELS, *AFTER_RESET, *GAMES]
    return [*flat(make() for make in makers), jf.AutoReset()]


def random_pipe(rng, mode):
    def some(makers, chances):
        count = rng.choice(len(chances), p=np.array(chances) / sum(chances))
        return [makers[i]() for i in rng.choice(len(makers), count, replace=False)]

    anywhere = some(STREAMS + ANYWHERE, [0, 1, 2, 2])
    num_above, game = rng.integers(2), some(GAMES, [7, 1])
    levels = some(LEVELS[: 2 if game else 3], [1, 1])
    below = [*anywhere[num_above:], *some(TIMING, [1, 2, 1]), *levels]
    below += [*some(JOINS, [1, 1]), *some(STARTS[: 2 if game else 3], [2, 1])]
    below = [below[i] for i in rng.permutation(len(below))]
    reset = jf.AutoReset(mode=mode, strategy=rng.choice(["auto", "lazy"]).item())
    above = [*some(AFTER_RESET, [9, 1]), *anywhere[:num_above], *some(STREAMS, [0, 1])]
    bare = (Duel if game else Track)(int(rng.integers(3, 6)))
    return bare, flat([*game, *below, reset, *above])
