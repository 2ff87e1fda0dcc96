#!/usr/bin/env bash
# Runs the core tests and the core cases on a GPU machine that may have no network. It must already
# have jax with CUDA, flax, chex, optax, matplotlib, six, pytest, pytest-xdist and hypothesis.
#
#   benchmarks/on_gpu.sh fetch   # With a network: puts the rest in build/wheels, to take along.
#   benchmarks/on_gpu.sh         # On the GPU machine: writes build/gpu.json and build/gpu.png.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ ${1:-} == fetch ]]; then
    exec python3 -m pip download -q --no-deps --only-binary=:all: -d build/wheels \
        gymnax==0.0.9 gymnasium farama-notifications cloudpickle seaborn
fi

python3 -m pip install -q --no-index --no-deps --upgrade --target build/site build/wheels/*.whl
# Naming the platform makes a missing GPU an error. The test workers share its memory.
export PYTHONPATH=$PWD/build/site JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu}
export XLA_FLAGS=${XLA_FLAGS:-}
XLA_PYTHON_CLIENT_PREALLOCATE=false python3 -m pytest -q -n "${WORKERS:-8}" -m "not integration" \
    tests/pipe/test_{pipe,fresh_starts}.py tests/test_properties.py \
    tests/transforms/test_{skip,auto_reset}.py \
    tests/streams/test_{normalize,platforms}.py tests/data/test_rollout.py tests/replay/test_replay.py
python3 -m benchmarks --out build/gpu "$@"
