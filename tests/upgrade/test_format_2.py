"""What release 2643fc1 stored opens, and goes on as it did there."""

import jax
import jax.numpy as jnp
import pytest
from flax import serialization

import jaxframes as jf
from tests import saved_format_2, saved_starts
from tests.envs import KEY, same
from tests.sweeps import sweep
from tests.upgrade.test_released import read_by_orbax, same_results

pytestmark = [pytest.mark.third_party, pytest.mark.filterwarnings("ignore:Replay cannot read")]


def saved(name):
    return serialization.msgpack_restore((saved_format_2.FOLDER / f"{name}.msgpack").read_bytes())


def blank(tree):
    return jax.tree.map(lambda x: jnp.zeros_like(x) if isinstance(x, jax.Array) else 0 * x, tree)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(saved_format_2.KINDS, every=4))
def test_every_stored_form_gives_the_released_results(name, tmp_path):
    forms, (env, like, use) = saved(name), saved_format_2.KINDS[name]()
    opened = jf.from_checkpoint(env, forms["checkpoint"], like=blank(like))
    same_results(saved_starts.results(use, opened), forms["results"])
    part = saved_format_2.bare_part(name, opened)
    same(jf.from_checkpoint(env, forms["flax"], like=blank(part)), part)
    if "orbax" in forms:
        tree = read_by_orbax(tmp_path, forms["orbax"], jf.to_checkpoint(env, like))
        same(jf.from_checkpoint(env, tree, like=blank(like)), opened)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("name", "transforms"),
    [
        ("readme", [jf.Map(lambda x: x[::2]), jf.AutoReset(), jf.FrameStack(2)]),
        ("main_job", [jf.FrameSkip(4), jf.AutoReset(), jf.FrameStack(4)]),
    ],
)
def test_the_main_job_resumes(name, transforms):
    env, forms = jf.from_gymnax("CartPole-v1").pipe(*transforms).vectorize(3), saved(name)
    fresh = {"carry": jf.rollout(env, None, KEY, 1)[0], "steps": 0, "best": 0.0, "epoch": 0}
    run = jf.from_checkpoint(env, forms["checkpoint"], like=fresh)
    assert (run["steps"], run["best"], run["epoch"]) == (2**33 + 1, 21.3, 4)
    steps = saved_starts.results(lambda carry: saved_starts.going_on(env, carry)[1], run["carry"])
    same_results(steps, forms["results"][:-2])


@pytest.mark.slow
def test_a_default_record_comes_back_without_the_fields_that_it_lacked():
    (env, like, use), forms = saved_format_2.default_record(), saved("default_record")
    opened = jf.from_checkpoint(env, forms["checkpoint"], like=blank(like))
    assert opened[1].action_mask is opened[1].raw_observation is None
    same_results(saved_starts.results(use, opened), forms["results"])
    with pytest.raises(ValueError, match=r"differ in the leaves \['1.action_mask'"):
        jf.from_checkpoint(env, jf.to_checkpoint(env, opened), like=like)
