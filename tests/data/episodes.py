"""The episodes that each format's file holds.

With `lerobot[dataset]` installed, running this file writes them anew into `lerobot/`, as LeRobot
0.7.1 did. It needs PyTorch, which is why the result is kept.
"""

import shutil
from pathlib import Path

import numpy as np

# Each episode's observations, actions and rewards, and whether it terminates.
RNG = np.random.default_rng(0)
EPISODES = [
    (RNG.random((n + 1, 2), np.float32), RNG.random((n, 2), np.float32), RNG.random(n), ends)
    for n, ends in [(4, True), (6, False), (1, True), (2, False)] * 3
]
LEROBOT, CAMERA = Path(__file__).parent / "lerobot", "observation.images.top"


def picture(observation):
    return np.full((64, 64, 3), 255 * observation[0], np.uint8)


def write_lerobot(kind):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    vector = {"dtype": "float32", "shape": (2,), "names": ["hip", "knee"]}
    features = {"observation.state": vector, "action": vector}
    features[CAMERA] = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "rgb"]}
    features["next.reward"] = {"dtype": "float32", "shape": (1,), "names": None}
    features["next.success"] = {"dtype": "bool", "shape": (1,), "names": None}
    shutil.rmtree(root := LEROBOT / kind, ignore_errors=True)
    sizes = {"data_files_size_in_mb": 0.015, "video_files_size_in_mb": 0.006}  # For several files.
    dataset = LeRobotDataset.create("tests/episodes", 30, features, root, **sizes)
    for seen, actions, rewards, ends in EPISODES:
        for t, action in enumerate(actions):
            frame = {"observation.state": seen[t], "action": action, CAMERA: picture(seen[t])}
            frame["next.reward"] = np.float32([rewards[t]])
            frame["next.success"] = np.array([ends and t == len(actions) - 1])
            dataset.add_frame(frame | {"task": "lift" if ends else "push"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    shutil.rmtree(root / "meta/episodes")  # It is large, and no recipe reads it.


if __name__ == "__main__":
    write_lerobot("image")
    write_lerobot("video")
