"""Mistakes. A type checker must mark each line after the blank one, and no other."""

import jax

import jaxframes as jf

key, env = jax.random.key(0), jf.from_gymnax("CartPole-v1").pipe(jf.AutoReset())
state, timestep = env.init(key)

jf.FrameStack(4, axes=1)
jf.FrameStack(env, 4)
jf.ClipAction(-1, 1)
jf.AutoReset(mode="nextstep")
jf.FrameSkip(4, interpolation="lineer")
jf.Noise(0.1, distribution="gaussian")
jf.AgentIndicator(channel_axis=1)
jf.Replay(env, 100).smaple()
jf.rollout(env, None, key, 4, record=["rewards"])
jf.rollout(env, lambda observation: 0, key, 4)
print(jf.rollout(env, None, key, 4)[1].rewards)
jf.evaluate(env, None, key, 4, record="observation")
print(jf.evaluate(env, None, key, 4).info)
jf.from_episodes([], last_row="steps")
env.pipe(jf.AutoReset)
env.reset(key)
env.step(state, 0, key)
print(timestep.obs)
print(state.obs)
