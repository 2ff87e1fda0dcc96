"""The mistakes of someone who comes from Gymnasium, gymnax or brax, and what they are told."""

import inspect

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, Clock
from tests.test_docs import exported
from tests.test_own_transforms import Double

ENV = Clock(action_spec=jf.Discrete(2)).pipe(jf.AutoReset(), jf.FrameStack(2)).vectorize(4)
ZEROS = np.zeros(4, np.int32)


def state():
    return ENV.init(KEY)[0]


def remembering(key, timestep, memory):
    return jf.PolicyOutput(ZEROS, policy_state=ZEROS)


MISTAKES = [
    (lambda: jf.Normalize(ENV), "env.pipe(Normalize(...))"),
    (lambda: jf.TimeLimit(Clock(), 4), "env.pipe(TimeLimit(...))"),
    (lambda: jf.ClipAction(ENV), "env.pipe(ClipAction(...))"),
    (lambda: Double(ENV), "env.pipe(Double(...))"),
    (lambda: jf.FrameStack(gymnasium.make("CartPole-v1"), 4), "env.pipe(FrameStack(...))"),
    (lambda: jf.Controller(gymnasium.make("CartPole-v1"), remembering), "from_gymnasium"),
    (lambda: jf.ClipAction(-1, 1), "OnAction(Clip(low, high))"),
    (lambda: jf.rollout(ENV, lambda *_: (ZEROS, ZEROS), KEY, 2), "jf.PolicyOutput(action, extras)"),
    (lambda: jf.evaluate(ENV, lambda *_: (ZEROS, {}), KEY, 2), "jf.PolicyOutput(action, extras)"),
    (lambda: jf.rollout(ENV, remembering, KEY, 2), "policy_state=None"),
    (lambda: jf.evaluate(ENV, remembering, KEY, 2), "policy_state=None"),
    (lambda: jf.rollout(ENV, lambda x: 0, KEY, 2), "policy(key, timestep, policy_state)"),
    (lambda: jf.evaluate(ENV, lambda x, y, z: x.observation, KEY, 2), "policy(key, timestep,"),
    (lambda: ENV.step(state(), ZEROS, KEY), "env.step(key, state, action)"),
    (lambda: ENV.step(KEY, ENV.init(KEY)[1], ZEROS), "Pass the first value"),
    (lambda: ENV.init(0), "jax.random.key(seed)"),
    (lambda: ENV.reset(KEY), "env.init(key)"),
    (lambda: ENV.action_space, "env.action_spec"),
    (lambda: ENV.action_size, "env.action_spec"),
    (lambda: ENV.observation_size, "env.observation_spec"),
    (lambda: ENV.default_params, "env.params"),
]


@pytest.mark.parametrize(("mistake", "fix"), MISTAKES)
def test_the_error_is_short_and_has_the_line_to_write(mistake, fix):
    with pytest.raises((TypeError, ValueError, AttributeError)) as caught:
        mistake()
    notes = getattr(caught.value, "__notes__", [])
    assert any(fix in text for text in (str(caught.value), *notes))
    assert len(str(caught.value)) < 400


def test_a_subclass_keeps_its_own_error():
    class WithMargin(jf.ClipAction):
        def __init__(self, margin):
            raise ValueError(f"{margin=}")

    with pytest.raises(ValueError, match="margin=2"):
        WithMargin(2)


def test_an_env_may_have_those_names_itself():
    class Sized(Clock):
        def __init__(self):
            super().__init__()
            self.action_size = 3

    assert Sized().action_size == 3


USUAL = {"env": ENV, "pipe": ENV, "key": KEY, "policy": None, "fn": abs, "entry": "a", "dtype": int}
USUAL |= {"first": [1, 0], "xs": [1.0, 2.0], "transform": jf.Clip(), "name_or_env": object()}
LONG = np.linspace(-1e9, 1e9, 900)


@pytest.mark.slow
@pytest.mark.parametrize("long", [LONG, LONG.tolist(), {"a": LONG}], ids=["array", "list", "dict"])
def test_no_error_prints_an_array_at_length(long):
    lengths = {}
    for name, fn in exported().items():
        if name in ("jaxframes.to_onnx", "jaxframes.Policy"):  # One writes a file.
            continue
        parameters = inspect.signature(fn).parameters.values()
        named = [x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        usual = {x.name: USUAL.get(x.name, 2) for x in named if x.default is x.empty}
        for parameter in named:
            try:
                jax.eval_shape(lambda f=fn, x=usual | {parameter.name: long}: f(**x) and None)
            except Exception as error:
                lengths[name, parameter.name] = len(str(error))
    assert len(lengths) > 200
    assert {place: size for place, size in lengths.items() if size > 600} == {}


def test_states_print_by_their_shapes():
    stack = jf.FrameStack(4).init(jnp.full(500, 7.25))[0]
    nested = jf.Pipe(Clock().pipe(jf.Noise(0.1), jf.Normalize())).init(KEY)[0]
    buffer = jf.Replay(ENV, 100).init(ENV.init(KEY)[1])
    for one in (state(), nested, buffer, stack):
        assert "Array" not in repr(one) and "int32[" in repr(one)
    assert repr(stack) == "Ring(frames=float32[4, 500], cursor=int32[], age=int32[])"


@pytest.mark.parametrize("shape", [(12,), (4, 3)])
def test_a_transform_prints_on_one_line(shape):
    pose = np.tile(np.float32([0.1, 0.9, -1.8]), 4).reshape(shape)
    assert "\n" not in repr(jf.OnAction(jf.Scale(0.5, pose)))
