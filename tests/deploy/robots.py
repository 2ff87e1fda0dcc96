"""A small plant that logs its commands, and ways to drive it as a robot's own loop would."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

import jaxframes as jf
from tests.envs import KEY, roll, same

LONGEST = 17


def moved(xp, x, command):
    command = xp.clip(xp.nan_to_num(command), -99, 99)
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

    def sensed(self, x, t):
        return self.view(x)

    def init(self, key):
        x, length = jax.random.normal(key, (3,)), jax.random.randint(key, (), 1, LONGEST + 1)
        state = {"x": x, "start": x, "t": 0, "length": length, "log": jnp.zeros((LONGEST, 2))}
        return state, jf.TimeStep.start(self.sensed(x, 0))

    def step(self, key, state, action):
        command, t = self.motors(action), state["t"]
        x = moved(jnp, state["x"], command)
        state = state | {"x": x, "t": t + 1, "log": state["log"].at[t].set(command)}
        return state, jf.TimeStep.transition(self.sensed(x, t + 1), x[0], t + 1 >= state["length"])


class Faulty(Plant):
    """Its sensor fails by a schedule, and its motors survive any command."""

    rng = np.random.default_rng(0)
    faults = rng.choice([np.nan, np.inf, -np.inf, 1e30, 0], (LONGEST + 1, 3)).astype(np.float32)
    fails = rng.random(faults.shape) < 0.2
    faults[2, :2], fails[2, :2] = (np.nan, np.inf), True  # So that short episodes meet both.

    def sensed(self, x, t):
        return jnp.where(jnp.asarray(self.fails)[t], jnp.asarray(self.faults)[t], x)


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


def in_tract(model, folder):
    import tract

    onnx.save(model, path := str(folder / "model.onnx"))
    runnable = tract.onnx().load(path).into_model().into_runnable()
    taken, given = ([x.name for x in xs] for xs in (model.graph.input, model.graph.output))

    def run(inputs):
        results = runnable.run([inputs[name] for name in taken])
        return {name: x.to_numpy() for name, x in zip(given, results, strict=True)}

    return run


def in_onnxruntime(path, command_spec, run=None):
    """`run` takes the place of the session, whose names and shapes are still used."""
    session = onnxruntime.InferenceSession(str(path))
    taken = {x.name: x for x in session.get_inputs()}
    state = {
        name: np.zeros(x.shape, x.type[7:-1].replace("float", "float32"))
        for name, x in taken.items()
        if name.startswith("state")
    }

    def tick(reading, first, **more):
        given = zip(names("reading", reading), jax.tree.leaves(reading), strict=True)
        inputs = {name: np.asarray(x) for name, x in given if name in taken}
        inputs |= state | more | {"first": np.array(first)}
        results = run(inputs).values() if run else session.run(None, inputs)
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
            reading = sensor(x) if sensor else plant.sensed(x, t)
            command = tick(reading, t == 0)
            same(np.asarray(plant.motors(command)), expected, 1e-5, isinstance(plant, Faulty))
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
    """With statistics of random play, if it has a normalizer."""
    if not jax.eval_shape(pipe.init, KEY)[0].statistics:
        return pipe
    return jf.freeze(pipe, jf.get_statistics(roll(pipe, 40, record=())[0]))
