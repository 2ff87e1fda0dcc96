"""A small plant that logs its commands, and ways to drive it as a robot's own loop would."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

import jaxframes as jf
from tests.envs import KEY, roll, same

LONGEST = 17


def moved(xp, x, command):
    return 0.8 * x + 0.3 * xp.sin(x[::-1] + xp.concatenate([command, command[:1] - command[1:]]))


class Plant(jf.Env):
    """Episodes have a random start and length, so they end at any tick of a decision.

    `view(x)` is its observation, and `motors(action)` the two numbers that move it.
    """

    def __init__(self, view=lambda x: x, action_spec=None, motors=lambda a: a, agents=None):
        self.view, self.motors, self.agents = view, motors, agents
        self.action_spec = jf.Box(-2, 2, (2,)) if action_spec is None else action_spec
        shapes = jax.eval_shape(view, jnp.zeros(3))
        self.observation_spec = jax.tree.map(lambda x: jf.Box(shape=x.shape, dtype=x.dtype), shapes)

    def init(self, key):
        x, length = jax.random.normal(key, (3,)), jax.random.randint(key, (), 1, LONGEST + 1)
        state = {"x": x, "start": x, "t": 0, "length": length, "log": jnp.zeros((LONGEST, 2))}
        return state, jf.TimeStep.start(self.view(x))

    def step(self, key, state, action):
        command, t = self.motors(action), state["t"]
        x = moved(jnp, state["x"], command)
        state = state | {"x": x, "t": t + 1, "log": state["log"].at[t].set(command)}
        return state, jf.TimeStep.transition(self.view(x), x[0], t + 1 >= state["length"])


def episodes(pipe, policy, policy_state=None):
    """The start and the commands of each episode that the pipe itself ran."""
    record = "env_state", "terminated", "truncated", "valid"
    steps = jax.device_get(roll(pipe, 60, KEY, policy, policy_state=policy_state, record=record)[1])
    ends = jax.tree.map(lambda x: x[np.asarray(steps.done)], steps.env_state)
    assert len(ends["t"]) > 2
    return [(x, log[:t]) for x, log, t in zip(ends["start"], ends["log"], ends["t"], strict=True)]


def in_jax(controller):
    state = None

    def tick(reading, first):
        nonlocal state
        run = controller.init(reading) if state is None else controller.step(state, reading, first)
        state, command = run
        return command

    return tick


def names(prefix, tree):
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [".".join([prefix, *(str(key.key) for key in path)]) for path in paths]


def in_onnxruntime(path, command_spec):
    session = onnxruntime.InferenceSession(str(path))
    taken = {x.name: x for x in session.get_inputs()}
    state = {
        name: np.zeros(x.shape, x.type[7:-1].replace("float", "float32"))
        for name, x in taken.items()
        if name.startswith("state")
    }

    def tick(reading, first):
        given = zip(names("reading", reading), jax.tree.leaves(reading), strict=True)
        inputs = {name: np.asarray(x) for name, x in given if name in taken}
        results = session.run(None, inputs | state | {"first": np.array(first)})
        outputs = {x.name: y for x, y in zip(session.get_outputs(), results, strict=True)}
        state.update({name: outputs["next_" + name] for name in state})
        commands = (outputs[name] for name in names("command", command_spec))
        return jax.tree.structure(command_spec).unflatten(commands)

    return tick


def check_drive(tick, plant, logged, sensor=None):
    """In closed loop on the bare plant, `tick` gives the `logged` commands. Returns all ticks."""
    ticks = []
    for x, log in logged:
        for t, expected in enumerate(log):
            reading = (sensor or plant.view)(x)
            command = tick(reading, t == 0)
            same(np.asarray(plant.motors(command)), expected, 1e-5)
            x = moved(np, x, np.asarray(plant.motors(command)))
            ticks.append((reading, t == 0, command))
    return jax.tree.map(lambda *column: np.stack(column), *ticks)


def mixing(spec):
    """A policy in which each number of the action depends on all of the observation."""

    def policy(key, timestep, _):
        leaves = jax.tree.leaves(timestep.observation)
        x, rng = (
            jnp.concatenate([x.ravel().astype(float) for x in leaves]),
            np.random.default_rng(0),
        )

        def action(leaf):
            weights = rng.normal(0, 0.5 / len(x) ** 0.5, (*leaf.shape, len(x))).astype(np.float32)
            return jnp.tanh(weights @ x)

        return jax.tree.map(action, spec)

    return policy


def frozen(pipe):
    """With statistics of random play, if it has a normaliser."""
    if not jax.eval_shape(pipe.init, KEY)[0].statistics:
        return pipe
    return jf.freeze(pipe, jf.get_statistics(roll(pipe, 40, record=())[0]))
