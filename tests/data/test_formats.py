"""The manual's recipe for each format, on a small file in its layout, against a plain loop."""

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.envs import KEY, same
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.integration
# Each episode's observations, actions and rewards, and whether it terminates.
RNG = np.random.default_rng(0)
EPISODES = [
    (RNG.random((n + 1, 2), np.float32), RNG.random((n, 2), np.float32), RNG.random(n), ends)
    for n, ends in [(4, True), (6, False), (1, True), (2, False)] * 3
]


def recipe(name):
    (block,) = (x for x in blocks(ROOT / "docs/storage.md") if f"def {name}(" in x)
    exec(block.partition("\nstacks, ")[0], names := {"jf": jf, "np": np})
    return names[name]


def joined(part):
    return np.concatenate([part(*episode) for episode in EPISODES])


def last(n, flag=True):
    return (np.arange(n) == n - 1) & flag


def without_finals():
    """Only a termination keeps its last step."""
    return [
        (np.vstack([x[:-1], x[-2]]), a, r, True) if ends else (x[:-1], a[:-1], r[:-1], False)
        for x, a, r, ends in EPISODES
    ]


def d4rl(folder, with_successors):
    import h5py

    with h5py.File(path := folder / "data.hdf5", "w") as file:
        file["observations"] = file["infos/qpos"] = joined(lambda x, *_: x[:-1])
        file["actions"], file["rewards"] = joined(lambda *x: x[1]), joined(lambda *x: x[2])
        file["terminals"] = joined(lambda _, a, __, ends: last(len(a), ends))
        file["timeouts"] = joined(lambda _, a, __, ends: last(len(a), not ends))
        file["metadata/algorithm"] = "SAC"
        if with_successors:
            file["next_observations"] = joined(lambda x, *_: x[1:])
    return recipe("d4rl")(path), EPISODES if with_successors else without_finals()


def padded_actions(x, actions, *_):
    return np.vstack([actions, 9 + actions[:1]])


def unlabelled():
    return [(x, a, 0 * r, False) for x, a, r, _ in EPISODES]


def ogbench(folder, _):
    arrays = {"observations": joined(lambda x, *_: x), "actions": joined(padded_actions)}
    np.savez(path := folder / "data.npz", terminals=joined(lambda x, *_: last(len(x))), **arrays)
    return recipe("ogbench")(path), unlabelled()


def robomimic(folder, with_successors):
    import h5py

    with h5py.File(path := folder / "demos.hdf5", "w") as file:
        for i, (x, actions, rewards, ends) in enumerate(EPISODES):
            demo = file.create_group(f"data/demo_{i}")
            demo.attrs["num_samples"] = len(actions)
            demo["obs/eef"], demo["states"] = x[:-1], x[:-1]
            demo["actions"], demo["rewards"] = actions, rewards
            demo["dones"] = np.full(len(actions), int(ends))
            if with_successors:
                demo["next_obs/eef"] = x[1:]
        file["mask/train"] = [b"demo_0"]
    return recipe("robomimic")(path, ["eef"]), EPISODES if with_successors else without_finals()


def lerobot(folder, _):
    import pyarrow.parquet

    def vectors(rows):
        return pyarrow.FixedSizeListArray.from_arrays(rows.ravel(), 2)

    times = joined(lambda x, *_: np.arange(len(x)))
    table = pyarrow.table(
        {
            "observation.state": vectors(joined(lambda x, *_: x)),
            "action": vectors(joined(padded_actions)),
            "timestamp": np.float32(times / 30),
            "frame_index": times,
            "episode_index": np.cumsum(times == 0) - 1,
            "index": np.arange(len(times)),
            "task_index": 0 * times,
        }
    )
    (chunk := folder / "data/chunk-000").mkdir(parents=True)
    for i, rows in enumerate([table[:12], table[12:]]):
        pyarrow.parquet.write_table(rows, chunk / f"file-{i:03d}.parquet")
    return recipe("lerobot")(folder), unlabelled()


def rlds_rows(x, actions, rewards, ends):
    fields = {"observation": x, "action": padded_actions(x, actions)}
    fields |= {"reward": np.float32([*rewards, 9]), "discount": np.ones(len(x), np.float32)}
    fields |= {"is_first": last(len(x))[::-1], "is_last": last(len(x))}
    fields["is_terminal"] = last(len(x), ends)
    return [{name: column[t] for name, column in fields.items()} for t in range(len(x))]


def rlds(folder, _):
    """As `tfds.as_numpy` gives them. Reading its files takes TensorFlow."""
    return recipe("rlds")({"steps": iter(rlds_rows(*x))} for x in EPISODES), EPISODES


def check(env, episodes):
    expected = {}
    for seen, actions, rewards, ends in episodes:
        stacks = [np.stack([seen[max(t - 1, 0)], seen[t]]) for t in range(len(seen))]
        for t, action in enumerate(actions):
            end = min(t + 3, len(actions))
            total = sum(0.9**k * reward for k, reward in enumerate(rewards[t:end]))
            discount = 0.9 ** (end - t) * (not ends or end < len(actions))
            expected[action.tobytes()] = stacks[t], total, stacks[end], discount
    pipe = env.pipe(jf.Flatten(), jf.FrameStack(2))
    replay = jf.Replay(pipe, 100, n_step=3, discount=0.9)
    batch = jax.device_get(replay.sample(replay.fill(pipe), KEY, 999))
    names = [action.tobytes() for action in batch.action]
    assert set(names) == set(expected)
    rows = tuple(map(np.array, zip(*map(expected.get, names), strict=True)))
    same((batch.observation, batch.reward, batch.next_observation, batch.discount), rows, 1e-6)


@pytest.mark.parametrize(
    ("write", "with_successors"),
    [
        *((x, True) for x in (d4rl, ogbench, robomimic, lerobot, rlds)),
        (d4rl, False),
        (robomimic, False),
    ],
)
def test_stacks_and_returns(write, with_successors, tmp_path):
    check(*write(tmp_path, with_successors))


@pytest.mark.parametrize("kind", ["memory-mapped", "HDF5"])
def test_minibatches_come_from_disk(kind, tmp_path):
    import h5py

    first = np.arange(50) % 7 == 0
    arrays = np.arange(100, dtype="float32").reshape(50, 2), np.arange(50), first
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        for i, x in enumerate(arrays):
            file[str(i)] = x
            np.save(tmp_path / f"{i}.npy", x)
        mapped = [np.load(tmp_path / f"{i}.npy", mmap_mode="r") for i in range(3)]
        stored = file.values() if kind == "HDF5" else mapped
        stacks, chunks, padded = next(iter(recipe("minibatches")(*stored, 50)))
    t = np.asarray(chunks)[:, :1]
    assert sorted(t[:, 0]) == list(range(50))
    scaled = (arrays[0] - arrays[0].mean(0)) / arrays[0].std(0)
    same(stacks, scaled[np.maximum(t + np.arange(-3, 1), t // 7 * 7)], 1e-5)
    ends = np.minimum(t // 7 * 7 + 6, 49)
    same((chunks, padded), (np.minimum(t + np.arange(8), ends), t + np.arange(8) > ends))
