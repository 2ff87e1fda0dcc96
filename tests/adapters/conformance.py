"""Checks each adapter against its library. Run this module to rewrite the manual's table."""

import collections
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxframes.core.policy import sample_action
from tests.adapters.libraries import DOWNLOADS, LIBRARIES, NEVER, playground_downloads
from tests.envs import KEY, same

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "conformance.md"
NUM_ENVS, MAX_STEPS = 64, 14
# At their limit these show their next round's start, which the adapter cannot get behind.
SHOWS_A_RESET = ("storm", "coin_game")
# In these, some episodes must end by themselves exactly at the limit.
COINCIDE = (
    "CartPole-v1",
    "inverted_pendulum",
    "switch_riddle",
    "Snake-v1",
    "Navix-LavaGapS5-v0",
    "MiniGrid-EmptyRandom-5x5",
)


def reason_to_leave_out(library, name):
    if library.startswith("Playground") and name in playground_downloads():
        return DOWNLOADS
    reasons = LIBRARIES[library].left_out.items()
    return next((reason for prefix, reason in reasons if name.startswith(prefix)), None)


def forms(tree):
    return jax.tree.map(lambda x: (x.shape, np.dtype(x.dtype).name), tree)


def trace(library, name):
    """`init` and `step` have one form, which is the specs', and the masks fit the actions."""
    env = LIBRARIES[library].adapt(name)
    state, start = jax.eval_shape(env.init, KEY)
    action = jax.eval_shape(
        lambda mask: sample_action(env.action_spec, KEY, mask), start.action_mask
    )
    new, after = jax.eval_shape(env.step, KEY, state, action)
    assert jax.tree.flatten((state, start)) == jax.tree.flatten((new, after))
    assert forms(start.observation) == forms(env.observation_spec)
    assert forms(action) == forms(env.action_spec)
    if start.action_mask is not None:
        assert forms(start.action_mask) == forms(jax.tree.map(lambda x: x.choices, env.action_spec))


def run(library, name, limit):
    """Compares a batch with the library's own steps. Returns how many ended in both ways at once.

    The same env without a limit says which endings are terminations, and what the last
    observation is where no reset follows.
    """
    env, by_hand = LIBRARIES[library].limited(name, limit)
    unlimited = by_hand if limit == NEVER else LIBRARIES[library].limited(name, NEVER)[1]

    def episode(key):
        def step(carry, key):
            (state, timestep), own_state, free_state = carry
            legal, free = (
                sample_action(env.action_spec, key, m) for m in (timestep.action_mask, None)
            )
            # Some actions ignore the mask, since that is how many episodes end.
            wild = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.1)
            action = jax.tree.map(lambda a, b: jnp.where(wild, a, b), free, legal)
            ours = env.step(key, state, action)
            own_state, *theirs = by_hand.step(key, own_state, action)
            free_state, free_observation, _, ends = unlimited.step(key, free_state, action)
            return (ours, own_state, free_state), (ours[1], theirs, free_observation, ends)

        start, (own_state, first) = env.init(key), by_hand.reset(key)
        carry = start, own_state, unlimited.reset(key)[0]
        keys = jax.random.split(key, min(limit, MAX_STEPS))
        carry = jax.tree.map(steady, carry, jax.eval_shape(step, carry, key)[0])
        return start[1], first, jax.lax.scan(step, carry, keys)[1]

    results = jax.jit(jax.vmap(episode))(jax.random.split(KEY, NUM_ENVS))
    start, first, (ours, (observation, reward, done), free_observation, ends) = jax.device_get(
        results
    )
    alive = np.cumsum(done, 1) - done == 0

    def lived(tree):
        return tuple(leaf[alive] for leaf in jax.tree.leaves(tree))

    same(tuple(jax.tree.leaves(start.observation)), tuple(jax.tree.leaves(first)), 1e-4)
    same(lived((ours.final_observation, ours.reward)), lived((observation, reward)), 1e-3)
    at_limit = np.broadcast_to(np.arange(1, alive.shape[1] + 1) == limit, alive.shape)
    same(lived((ours.terminated, ours.truncated, ours.done)), lived((ends, at_limit, done)))
    assert limit == NEVER or ours.truncated[alive].any()
    if not name.startswith(SHOWS_A_RESET) and name != "overcooked":  # It shows its time left.
        same(lived(ours.final_observation), lived(free_observation), 1e-3)
    for values in jax.tree.leaves(start.observation), lived(ours.final_observation):
        for (path, spec), x in zip(
            jax.tree.leaves_with_path(env.observation_spec), values, strict=True
        ):
            slack = 1e-5 * np.abs(x.astype(float))
            assert ((spec.low <= x + slack) & (x - slack <= spec.high)).all(), (
                path,
                spec,
                x.min(),
                x.max(),
            )
    return int((ours.terminated & ours.truncated)[alive].sum())


def steady(leaf, like):
    """A library's reset may give other dtypes than its step, which a scan would refuse."""
    return (
        leaf
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
        else jnp.asarray(leaf, like.dtype).reshape(like.shape)
    )


def check(library, name):
    trace(library, name)
    if name in (families := LIBRARIES[library].families):
        coincidences = run(library, name, families[name])
        assert coincidences > 0 or name not in COINCIDE


def row(library):
    """Checks each of a library's envs, and returns its line of the table."""
    names, families = LIBRARIES[library].names(), LIBRARIES[library].families
    left_out = collections.defaultdict(list)
    for name in names:
        if reason := reason_to_leave_out(library, name):
            left_out[reason].append(name)
            continue
        try:
            check(library, name)
        except Exception as error:
            error.add_note(f"In {library}'s {name}.")
            raise
        if name.startswith(SHOWS_A_RESET):
            left_out["runs, but its final observation is its next round's first"].append(name)

    def listed(which):
        return ", ".join(f"`{name}`" for name in which) if len(which) < 5 else f"{len(which)} envs"

    reasons = [f"{listed(which)}: {reason}" for reason, which in left_out.items()]
    passed = len(names) - sum(map(len, left_out.values()))
    return f"| {library} | {len(names)} | {passed} | {len(families)} | {'; '.join(reasons)} |"


if __name__ == "__main__":
    introduction = PAGE.read_text().partition("| --- |")[0]
    PAGE.write_text(introduction + "| --- " * 5 + "|\n" + "".join(f"{row(x)}\n" for x in LIBRARIES))
