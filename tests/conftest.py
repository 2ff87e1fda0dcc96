import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.extend.backend import get_backend

# The tests spend their time compiling, and these flags about halve it. Plain AVX has no fused
# multiply-add, which unoptimized programs would use unevenly, and so round differently.
UNOPTIMISED = "--xla_backend_optimization_level=0 --xla_cpu_max_isa=AVX"
UNOPTIMISED += " --xla_cpu_parallel_codegen_split_count=1"  # The other cores run other tests.
if jax.__version_info__ < (0, 11):
    UNOPTIMISED += " --xla_llvm_disable_expensive_passes=true --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", UNOPTIMISED)  # `XLA_FLAGS= pytest` compiles as users do.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50)  # Tracing makes many small objects, and few cycles.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def strict_promotion(request):
    """Our code may not rely on implicit promotion. Other libraries' envs do."""
    if any(request.node.get_closest_marker(name) for name in ("third_party", "integration")):
        yield
    else:
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            yield


@pytest.fixture(autouse=True)
def free_compiled_programs():
    """Seldom, since tests share many small ones. A process can map only so many."""
    yield
    if len(get_backend().live_executables()) > 1500:
        jax.clear_caches()
