#!/usr/bin/env bash
# Runs benchmarks.estimate for each of $PLATFORMS, with the arguments given. Each compiler gets its
# own environment under build/, since their plugins need different versions of jax.
set -euo pipefail
cd "$(dirname "$0")/.."
for platform in ${PLATFORMS:-tpu gpu}; do
    case $platform in
        tpu) compiler=("jax[tpu]>=0.12") ;;
        gpu) compiler=("jax[cuda13-local]>=0.12" nvidia-cuda-nvcc) ;;
        *) echo "PLATFORMS holds '$platform'. Name tpu, gpu or both." >&2 && exit 2 ;;
    esac
    environment=build/compilers/$platform
    "${PYTHON:-python3.13}" -m venv "$environment"
    "$environment/bin/pip" install -q uv
    "$environment/bin/uv" pip install -q --python "$environment" -e ".[learn,pgx]" "${compiler[@]}"
    PATH="$PWD/$environment/bin:$PATH" python -m benchmarks.estimate "$platform" "$@"
done
