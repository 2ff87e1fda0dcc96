"""The manual's recipe for each format, on a small file in its layout, against a plain loop."""

import itertools
import json
import re

import jax
import numpy as np
import pytest

import jaxframes as jf
from tests.data.episodes import CAMERA, EPISODES, LEROBOT, picture
from tests.envs import KEY, same
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.integration


def recipe(name):
    page, names = blocks(ROOT / "docs/storage.md"), {"jf": jf, "np": np}
    for block in (x for x in page if f"def {name}(" in x or "def lerobot(" in x):
        exec(block.partition("\nstacks, ")[0], names)
    return names[name]


def joined(part):
    return np.concatenate([part(*episode) for episode in EPISODES])


def last(n, flag=True):
    return (np.arange(n) == n - 1) & flag


def without_finals(episodes=EPISODES):
    """Each last step's successor repeats its frame."""
    return [(np.vstack([x[:-1], x[-2]]), *rest) for x, *rest in episodes]


def all_truncated(episodes=EPISODES):
    return [(*x[:3], False) for x in episodes]


def d4rl(folder, variant):
    import h5py

    episodes = EPISODES
    if variant == "no timeouts":  # Then only the limit truncates.
        episodes = [x for x in EPISODES if x[3] or len(x[1]) == 6]
    with h5py.File(path := folder / "data.hdf5", "w") as file:

        def write(name, part):
            file[name] = np.concatenate([part(*episode) for episode in episodes])

        write("observations", lambda x, *_: x[:-1])
        write("infos" if variant == "infos are one array" else "infos/qpos", lambda x, *_: x[:-1])
        write("actions", lambda *x: x[1])
        columns = (-1, 1) if variant == "columns" else -1
        write("rewards", lambda *x: x[2].reshape(columns))
        write("terminals", lambda _, a, __, ends: 1.0 * last(len(a), ends).reshape(columns))
        if variant != "no timeouts":
            write("timeouts", lambda _, a, __, ends: last(len(a), not ends))
        if variant == "successors":
            write("next_observations", lambda x, *_: x[1:])
        file["metadata/algorithm"] = "SAC"
    return recipe("d4rl")(path, 6), episodes if variant == "successors" else without_finals(
        episodes
    )


def padded_actions(x, actions, *_):
    return np.vstack([actions, 9 + actions[:1]])


def unlabelled():
    return [(x, a, 0 * r, False) for x, a, r, _ in EPISODES]


def ogbench(folder, _):
    arrays = {"observations": joined(lambda x, *_: x), "actions": joined(padded_actions)}
    np.savez(path := folder / "data.npz", terminals=joined(lambda x, *_: last(len(x))), **arrays)
    return recipe("ogbench")(path), unlabelled()


def robomimic(folder, variant):
    import h5py

    with h5py.File(path := folder / "demos.hdf5", "w") as file:
        for i, (x, actions, rewards, ends) in enumerate(EPISODES, variant == "from 1"):
            demo = file.create_group(f"data/demo_{i:d}")
            demo.attrs["num_samples"] = len(actions)
            demo["obs/eef"], demo["states"], demo["actions"] = x[:-1], x[:-1], actions
            if variant != "only actions":
                demo["rewards"], demo["dones"] = rewards, np.full(len(actions), int(ends))
            if variant == "successors":
                demo["next_obs/eef"] = x[1:]
        file["mask/train"] = [b"demo_0"]
    expected = unlabelled() if variant == "only actions" else EPISODES
    env = recipe("robomimic")(path, ["eef"])
    return env, expected if variant == "successors" else without_finals(expected)


def diffusion_policy(folder, variant):
    import zarr

    root = zarr.open_group(folder / "data.zarr", zarr_format=variant)
    ends = np.cumsum([len(x[1]) for x in EPISODES])
    arrays = {"data/state": joined(lambda x, *_: x[:-1]), "data/action": joined(lambda *x: x[1])}
    for name, x in (arrays | {"meta/episode_ends": ends}).items():
        root.create_array(name, data=x, chunks=(5, *x.shape[1:]))
    env = recipe("diffusion_policy")(zarr.open(folder / "data.zarr", mode="r"), ["state"])
    return env, without_finals(unlabelled())


def lerobot(folder, variant):
    return recipe("lerobot")(LEROBOT / variant), without_finals(all_truncated())


def minari(folder, variant):
    import minari
    from gymnasium import spaces

    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations={"image": x, "mission": ["lift"] * len(x)},
            actions=actions,
            rewards=rewards,
            terminations=last(len(actions), ends),
            truncations=last(len(actions), not ends),
        )
        for x, actions, rewards, ends in EPISODES
    ]
    box = spaces.Box(0, 1, (2,))
    both = {"observation_space": spaces.Dict(image=box, mission=spaces.Text(4))}
    both["action_space"] = box
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        dataset = minari.create_dataset_from_buffers("a-v0", buffers, **both, data_format=variant)
    with pytest.raises(ValueError, match=r"observations\['mission'\] hold 'lift' in row 0"):
        jf.from_episodes(dataset)
    (line,) = re.findall(r"for Minari with\n`(.*?)`", (ROOT / "docs/storage.md").read_text())
    return eval(f"jf.{line}", {"jf": jf, "dataset": dataset}), EPISODES


def rlds_rows(x, actions, rewards, ends, last_is_step):
    fields = {"observation": x[:-1], "action": actions, "reward": np.float32(rewards)}
    if not last_is_step:
        fields = {"observation": x, "action": padded_actions(x, actions)}
        fields["reward"] = np.float32([*rewards, 0 if last_is_step is None else 9])
    size = len(fields["reward"])
    fields["observation"] = [{"state": x, "instruction": b"lift"} for x in fields["observation"]]
    fields |= {"is_first": last(size)[::-1], "is_last": last(size), "is_terminal": last(size, ends)}
    return [{name: column[t] for name, column in fields.items()} for t in range(size)]


def through_tfds(folder, episodes):
    tfds = pytest.importorskip("tensorflow_datasets")
    vector = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    step = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    step |= {"action": vector, "reward": np.float32}
    step["observation"] = {"state": vector, "instruction": tfds.features.Text()}
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "episodes",
        "1.0.0",
        tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)}),
        {"train": list(enumerate(episodes))},
        data_dir=folder,
        disable_shuffling=True,
    )
    return tfds.as_numpy(builder.as_dataset("train"))


def rlds(folder, last_is_step, stored=lambda _, episodes: episodes):
    episodes = stored(folder, [{"steps": rlds_rows(*x, last_is_step)} for x in EPISODES])
    if last_is_step is not None:
        with pytest.raises(ValueError, match="The last row has a reward"):
            recipe("rlds")(episodes)
    env = recipe("rlds")(episodes, last_is_step, lambda seen: seen["state"])
    return env, without_finals() if last_is_step else EPISODES


def rlds_files(folder, last_is_step):
    return rlds(folder, last_is_step, through_tfds)


def check_steps(env, episodes):
    steps = jf.play_back(env)[1]
    rows = [
        (actions[np.minimum(t + np.arange(3), len(actions) - 1)], t + np.arange(3) >= len(actions))
        for _, actions, *_ in episodes
        for t in range(len(actions))
    ]
    same(
        jf.future_window(steps.action, steps.first, 3),
        tuple(map(np.array, zip(*rows, strict=True))),
    )
    same(steps.reward.sum(), sum(x[2].sum() for x in episodes), 1e-6)
    same(steps.terminated, np.concatenate([last(len(x[1]), x[3]) for x in episodes]))
    same(steps.truncated, np.concatenate([last(len(x[1]), not x[3]) for x in episodes]))


def check_draws(env, episodes):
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


VARIANTS = {
    d4rl: ["successors", "plain", "no timeouts", "infos are one array", "columns"],
    ogbench: [None],
    robomimic: ["successors", "from 1", "only actions"],
    diffusion_policy: [2, 3],
    lerobot: ["image", "video"],
    minari: ["hdf5", "arrow"],
    rlds: [None, True, False],
    rlds_files: [None, True],
}


@pytest.mark.parametrize(("write", "variant"), [(a, b) for a in VARIANTS for b in VARIANTS[a]])
def test_rewards_endings_chunks_and_returns(write, variant, tmp_path):
    check_steps(*(both := write(tmp_path, variant)))
    if variant == VARIANTS[write][0]:
        check_draws(*both)


@pytest.mark.parametrize(("kind", "tolerance"), [("image", 0), ("video", 4)])
def test_lerobots_camera_task_and_statistics(kind, tolerance):
    steps = jf.play_back(recipe("lerobot_with_camera")(LEROBOT / kind, CAMERA))[1]
    seen, states = jax.device_get(steps.observation), joined(lambda x, *_: x[:-1])
    assert abs(seen["camera"] - np.array([*map(picture, states)], int)).max() <= tolerance
    same(seen["task"], joined(lambda _, a, __, ends: np.full(len(a), not ends)))
    same(steps.info["success"], joined(lambda _, a, __, ends: last(len(a), ends)))
    own = json.loads((LEROBOT / kind / "meta/stats.json").read_text())["observation.state"]
    same(seen["state"], (states - own["mean"]) / (np.array(own["std"]) + 1e-8), 1e-5)


def test_cloning_with_the_previous_action_and_a_joint_that_never_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup, *_, cloning = itertools.takewhile(
        lambda x: "np.quantile" not in x, blocks(ROOT / "docs/storage.md")
    )
    exec(setup, names := {})
    pairs = [np.c_[5 + x["actions"], np.full(50, 0.25)] for x in names["episodes"]]
    episodes = [x | {"actions": a} for x, a in zip(names["episodes"], pairs, strict=True)]
    names |= {"episodes": episodes, "recorded": jf.from_episodes(episodes)}
    names["steps"] = jf.play_back(names["recorded"])[1]
    changes = {
        "seeing = ": "seeing = jf.PreviousAction(concatenate=True), ",
        "nn.Dense(4)": "nn.Dense(8)",
        "[..., None]\n": ".reshape(-1, 4, 2)\n",
        "[:, None]": ".reshape(4, 2)",
    }
    for old, new in changes.items():
        assert old in cloning
        cloning = cloning.replace(old, new)
    exec(cloning.rpartition("assert")[0], names)
    errors = abs(names["commands"] - pairs[0]).mean(0)
    assert errors[0] < 0.3 * names["spread"][0] and errors[1] < 1e-6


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
