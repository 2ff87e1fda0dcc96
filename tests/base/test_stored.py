"""The same data in each container gives each function the same result, or the same error."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxframes as jf
from jaxframes.base.stored import read
from tests.envs import same

pytestmark = pytest.mark.integration
LABELS = np.repeat([0, 1], [4, 2])
FIRST, LAST = np.isin(range(6), (0, 4)), np.isin(range(6), (3, 5))
ROWS, NAMES = np.array([5, 1, 1, 4]), map(str, itertools.count())
STACK = jf.FrameStack(2)
NULLABLE = {"f": "Float32", "i": "Int64", "b": "boolean", "": object}


def arrow(x, folder=None):
    import pyarrow

    return pyarrow.chunked_array(
        [pyarrow.array(part, pyarrow.array(x).type) for part in (x[:2], x[2:])]
    )


def arrow_fixed(x, folder):
    import pyarrow

    column = pyarrow.array(x.ravel())
    for size in x.shape[:0:-1]:
        column = pyarrow.FixedSizeListArray.from_arrays(column, size)
    return column


def arrow_tensor(x, folder):
    import pyarrow

    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray
    return pyarrow.chunked_array([tensors(x) if x.ndim > 1 else x])


def arrow_table(x, folder):
    import pyarrow

    return pyarrow.table(list(x.T), names=list("abcdef")) if x.ndim == 2 else arrow(x.tolist())


def series(x, folder=None):
    import pandas

    return pandas.Series(list(x), index=range(len(x), 0, -1))


def frame(x, folder):
    import pandas

    return pandas.DataFrame(x, columns=["a"] * 6) if x.ndim == 2 else series(x)


def mapped(x, folder):
    np.save(path := folder / f"{next(NAMES)}.npy", x)
    return np.load(path, mmap_mode="r")


def hdf5(x, folder):
    import h5py

    return h5py.File(folder / next(NAMES), "w").create_dataset("x", data=x)


def zarr(x, folder):
    import zarr

    return zarr.create_array(folder / next(NAMES), data=x, chunks=(4, *x.shape[1:]))


def torch(x, folder=None):
    tensor = pytest.importorskip("torch").tensor(x)
    return tensor.requires_grad_(tensor.is_floating_point())


CONTAINERS = {
    "jax": lambda x, _: jnp.asarray(x),
    "nested lists": lambda x, _: x.tolist(),
    "list of rows": lambda x, _: list(x),
    "list of jax rows": lambda x, _: list(jnp.asarray(x)),
    "list of torch rows": lambda x, _: list(torch(x)),
    "masked": lambda x, _: np.ma.array(x),
    "arrow lists": lambda x, _: arrow(x.tolist()),
    "series from arrow": lambda x, _: arrow(x.tolist()).to_pandas(),
    "nullable": lambda x, folder: frame(x, folder).astype(NULLABLE[x.dtype.kind * (x.ndim < 3)]),
} | {
    x.__name__: x
    for x in (arrow_fixed, arrow_tensor, arrow_table, series, frame, mapped, hdf5, zarr, torch)
}


def results(held):
    # Six steps of six numbers, so that no shape tells rows from columns.
    values = np.arange(6 * 6 * 2, dtype=np.float32).reshape(6, 6, 2) / 4
    x = {"matrix": held(values), "vector": held(values[..., 0])}
    numbers, first, last = held(values[:, 0, 0]), held(FIRST), held(LAST)
    fields = {"actions": x["vector"], "rewards": numbers, "infos": x | {"t": numbers}}
    flat = jf.from_steps(x, **fields, terminations=last, episode_index=held(LABELS))
    ends = held(np.arange(6) == 5)
    whole = jf.from_episodes([{"observations": x, **fields, "terminations": ends}])
    return {
        "recordings": (flat.rows, whole.rows),
        "offline": (STACK.offline(x, first), STACK.offline_next(x, first, x)),
        "flags": (STACK.padding_mask(first), jf.first_from_done(last)),
        "offline_at": jf.offline_at(STACK, x, first, ROWS, next_xs=x),
        "under jit": jax.jit(lambda rows: jf.offline_at(STACK, x, first, rows))(ROWS),
        "windows": tuple(jf.future_window(x, first, 3, indices=at) for at in (None, ROWS)),
        "statistics": tuple(jf.fit_statistics(jf.Normalize(), x, at) for at in (None, last)),
    }


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_function_takes_each_container(kind, tmp_path):
    given, expected = results(lambda x: CONTAINERS[kind](x, tmp_path)), results(np.asarray)
    same(given, expected)
    assert jax.tree.map(lambda x: x.dtype, given) == jax.tree.map(lambda x: x.dtype, expected)


def test_records_in_each_container(tmp_path):
    import zarr

    records = np.array([(1, [0.5, 2]), (2, [1.5, 3])], [("n", "u1"), ("x", "f4", 2)])
    expected = {name: records[name] for name in ("n", "x")}
    steps = [{"n": n, "x": x} for n, x in zip(*expected.values(), strict=True)]
    group = zarr.open_group(tmp_path / "group")
    for name, x in expected.items():
        group.create_array(name, data=np.ascontiguousarray(x))
    for given in list(records), steps, series(steps), arrow(steps), hdf5(records, tmp_path), group:
        same(read("xs", given), expected)
        assert read("xs", given)["n"].dtype == np.uint8


def test_a_log_has_flags_beside_floats_and_its_table_may_be_the_infos():
    import pandas

    log = pandas.DataFrame({"hip": np.arange(6) / 2, "contact": FIRST})
    env = jf.from_steps(log, log["hip"], terminations=LAST, infos=log.assign(name="left"))
    steps = jf.play_back(env)[1]
    same((steps.observation, steps.info), (log.to_numpy(float), log.to_dict("list")))


def test_sixteen_bits_and_rows_that_are_traced():
    same(read("xs", torch(np.float32([0.5, 3])).bfloat16()), [0.5, 3])
    rows = list(jnp.eye(6))
    same(jax.jit(STACK.offline)(rows, FIRST), STACK.offline(jnp.eye(6), FIRST))


class Counted:
    """An array on disk, which counts the rows that are read."""

    shape, dtype, num_read = (10**9, 2), np.dtype(float), 0

    def __getitem__(self, rows):
        self.num_read += len(rows)
        return np.stack([rows, -rows], 1) / 2


def test_a_large_array_is_read_only_in_part():
    xs, first = Counted(), np.broadcast_to(False, 10**9)
    same(jf.offline_at(STACK, {"x": xs}, first, np.array([8]))["x"], [[[3.5, -3.5], [4, -4]]])
    same(jf.future_window(xs, first, 2, indices=np.array([8]))[0], [[[4, -4], [4.5, -4.5]]])
    assert xs.num_read == 4


USES = {
    "observations": lambda x: jf.from_steps(x, LAST, terminations=LAST),
    r"infos\['x'\]": lambda x: jf.from_steps(LAST, LAST, terminations=LAST, infos={"x": x}),
    "Episode 0's actions": lambda x: jf.from_episodes([{"observations": LAST, "actions": x}]),
    r"xs\['x'\]": lambda x: jf.fit_statistics(jf.Normalize(), {"x": x}),
    "xs": lambda x: STACK.offline(x, FIRST),
    "(xs)": lambda x: jf.offline_at(jf.FrameStack(3), x, FIRST, ROWS),
    "((xs))": lambda x: jf.future_window(x, FIRST, 2, indices=ROWS),
}


def spoiled(good, bad):
    return [bad if i == 3 else good for i in range(6)]


BAD = {
    "text": lambda: spoiled(1.0, "n/a"),
    "text in a series": lambda: series(spoiled(1.0, "n/a")),
    "ragged": lambda: spoiled([1, 2], [1]),
    "ragged in a series": lambda: series(spoiled(np.ones(2), np.ones(3))),
    "ragged in arrow": lambda: arrow(spoiled([1, 2], [1])),
    "ragged within a row": lambda: arrow(spoiled([[1], [2]], [[1], [2, 3]])),
    "missing within a row": lambda: spoiled([1, 2], [1, None]),
    "missing in a series": lambda: series(spoiled(1.0, np.nan)),
    "missing in a frame": lambda: series(spoiled(1, None)).convert_dtypes().to_frame(),
    "missing in arrow": lambda: arrow(spoiled(1, None)),
    "missing row in arrow": lambda: arrow(spoiled([1.0], None)),
    "missing within arrow": lambda: arrow(spoiled([1.0], [None])),
    "masked": lambda: np.ma.masked_equal(spoiled(1, 2), 2),
    "masked within a row": lambda: spoiled(np.ones(2), np.ma.masked_equal([1, 2], 2)),
}


@pytest.mark.parametrize("fault", BAD)
def test_an_error_names_the_array_the_row_and_the_fix(fault):
    for name, use in USES.items():
        with pytest.raises(ValueError, match=rf"^{name}.* row 3\b.*\. (Fill|Pad)"):
            use(BAD[fault]())


def test_the_word_that_made_a_column_text_is_named():
    with pytest.raises(ValueError, match="hold 'ERR' in row 3"):
        USES["xs"](series(spoiled("-1.5e3", "ERR")))


@pytest.mark.parametrize("name", USES)
def test_no_function_rounds_a_clock_or_a_counter_away(name):
    with pytest.raises(ValueError, match=r"float64 values near 1.7e\+09.*Subtract an offset"):
        USES[name](1.7e9 + np.arange(6) / 50)
    with pytest.raises(ValueError, match="the integer 16777217 among floats"):
        USES[name](spoiled((1, 0.5), (2**24 + 1, 0.5)))
    USES[name](np.stack([np.arange(6) * 1.1e9, np.full(6, 1.7e9 + 0.1), np.full(6, np.nan)], 1))


def test_a_clock_is_judged_by_its_steps_and_not_by_its_spread():
    days = 1.7e9 + np.arange(6) / 50 + 86_400 * LABELS
    with pytest.raises(ValueError, match="float64 values near"):
        USES["observations"](days)
    with jax.enable_x64():
        same(jf.play_back(USES["observations"](days))[1].observation, days)


def test_a_spec_keeps_a_counter_beside_a_reading():
    spec = jf.Box(shape=(), dtype=int), jf.Box(shape=())
    env = jf.from_steps([(2**24 + 1, 0.5)] * 6, LAST, terminations=LAST, observation_spec=spec)
    assert env.rows.observation[0][0] == 2**24 + 1
