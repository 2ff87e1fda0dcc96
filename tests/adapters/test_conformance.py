import pytest

from tests.adapters import conformance
from tests.adapters.libraries import LIBRARIES
from tests.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.integration
# These compile for too long, and have tests of their own.
QUICK = [x for x in LIBRARIES if x not in ("Craftax", "Playground on Warp")]
FAMILIES = [(x, name) for x in QUICK for name in [*LIBRARIES[x].families][:2]]


@pytest.mark.parametrize(("library", "name"), FAMILIES)
def test_the_first_families_of_each_library_conform(library, name):
    conformance.check(library, name)


@pytest.mark.skipif(not EXHAUSTIVE, reason="it takes a quarter of an hour: set EXHAUSTIVE=1")
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_registered_env_conforms_as_the_manual_says(library):
    row = conformance.row(library)
    assert row in conformance.PAGE.read_text(), "Run python -m tests.adapters.conformance"
