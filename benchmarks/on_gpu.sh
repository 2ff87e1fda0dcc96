#!/usr/bin/env bash
# Runs the core tests on an NVIDIA GPU, and prints the table for docs/performance.md. It is meant to
# take under ten minutes, and installs only into build/.
#
#   benchmarks/on_gpu.sh                            # JAX="jax[cuda13]" chooses another CUDA.
#   JAX=jax JAX_PLATFORMS=cpu benchmarks/on_gpu.sh --small   # To try it without a GPU.
#
# For a machine with no network, run `benchmarks/on_gpu.sh fetch` elsewhere and take build/wheels
# along. That machine needs jax, flax, chex, optax, matplotlib, six, pytest-xdist and hypothesis.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ ${1:-} == fetch ]]; then
    exec python3 -m pip download -q --no-deps --only-binary=:all: -d build/wheels \
        gymnax==0.0.9 gymnasium farama-notifications cloudpickle seaborn
elif [[ -d build/wheels ]]; then
    python3 -m pip install -q --no-index --no-deps --upgrade --target build/site build/wheels/*.whl
    export PYTHONPATH=$PWD/build/site
else
    python3 -m venv build/on_gpu
    export PATH=$PWD/build/on_gpu/bin:$PATH
    pip install -q uv
    uv pip install -q --python build/on_gpu -e ".[test,learn,playground]" "${JAX:-jax[cuda12]}"
fi

# Naming the platform makes a missing GPU an error. The test workers share its memory, as Warp does.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} XLA_PYTHON_CLIENT_PREALLOCATE=false
export XLA_FLAGS=${XLA_FLAGS:-}
status=0
python3 -m pytest -q -n auto --maxprocesses 8 \
    tests/pipe/test_{pipe,fresh_starts}.py tests/transforms/test_{skip,auto_reset}.py \
    tests/streams/test_{normalize,platforms}.py tests/data/test_rollout.py \
    tests/replay/test_replay.py || status=$?
python3 -m benchmarks.gpu_table "$@" | tee build/gpu.md
exit $status
