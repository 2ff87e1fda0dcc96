"""Reading flat arrays, and the manual's loader on a dataset five times its memory cap.

`python -m benchmarks.large_data` runs on Linux, and writes a temporary file of 5 GB.
"""

import itertools
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import h5py
import numpy as np

CAP, WIDTH = 2**30, 256


def reading() -> None:
    import jaxframes as jf

    for size in 10**3, 10**6, 10**7:
        seen, actions = np.ones((size, 17), np.float32), np.ones((size, 6), np.float32)
        started = time.perf_counter()
        ends = {"episode_index": np.arange(size) // 200, "last_row": "observation"}
        env = jf.from_steps(seen, actions, rewards=seen[:, 0], **ends)
        env.rows.observation.block_until_ready()
        print(f"from_steps reads {size:,} steps in {time.perf_counter() - started:.2f} s")


def serve(path: str, kind: str) -> None:
    """The operating system may drop a mapped file's pages, so only the rest counts as memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    import jaxframes as jf

    page = (Path(__file__).parents[1] / "docs/storage.md").read_text()
    exec(re.findall(r"import grain\n.*?(?=\nstacks, )", page, re.S)[0], names := {"jf": jf})
    peaks = []

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            peaks.append(int(re.findall(r"RssAnon:\s+(\d+)", status)[0]))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    file = h5py.File(path)
    arrays = [file[name] for name in ("observations", "actions", "first")]
    if kind == "mapped":
        arrays = [np.memmap(path, x.dtype, "r", x.id.get_offset(), x.shape) for x in arrays]
    started = time.perf_counter()
    batches = iter(names["minibatches"](*arrays))
    fitted = time.perf_counter()
    assert all(np.isfinite(batch[0]).all() for batch in itertools.islice(batches, 200))
    print(
        f"{kind}, {os.path.getsize(path) / CAP:.1f} times the cap: a peak of {max(peaks) // 1024} "
        f"MB, {fitted - started:.0f} s to fit, {5 * (time.perf_counter() - fitted):.0f} ms a batch"
    )


def serving() -> None:
    block = np.random.default_rng(0).random((2**16, WIDTH), np.float32)
    for num_blocks in 8, 5 * CAP // block.nbytes:
        with tempfile.NamedTemporaryFile() as temporary:
            size = num_blocks * len(block)
            with h5py.File(temporary.name, "w") as file:
                seen = file.create_dataset("observations", (size, WIDTH), np.float32)
                for start in range(0, size, len(block)):
                    seen[start : start + len(block)] = block
                file["actions"] = np.ones((size, 6), np.float32)
                file["first"] = np.arange(size) % 200 == 0
            for kind in "mapped", "HDF5":
                command = [sys.executable, "-m", "benchmarks.large_data", temporary.name, kind]
                subprocess.check_call(command, env=os.environ | {"MALLOC_ARENA_MAX": "1"})


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(*sys.argv[1:])
    else:
        reading()
        serving()
