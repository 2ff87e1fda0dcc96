import jax.numpy as jnp

import jaxframes as jf
from tests.envs import Dice, play, same


def test_an_entry_written_into_the_observation_is_in_the_spec():
    def add_speed(timestep, state, action):
        timestep.observation["inner"]["speed"] = jnp.stack([state, state])
        return timestep

    nested = jf.Map(lambda x: {"inner": {"x": x}}, spec={"inner": {"x": jf.Box(0, 1)}})
    env = Dice().pipe(nested, jf.Rewrite(add_speed), jf.AutoReset())
    assert env.observation_spec == {"inner": {"x": jf.Box(0, 1), "speed": jf.Box(shape=(2,))}}
    assert list(env.env.pipe(nested).observation_spec["inner"]) == ["x"]
    final = play(env, jnp.zeros((3, 2))).final_observation["inner"]
    same(final["speed"][:, 0], final["x"])
