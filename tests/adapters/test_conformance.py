import pytest

from tests.adapters import conformance
from tests.adapters.libraries import LIBRARIES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_registered_env_conforms_as_the_manual_says(library):
    row = conformance.row(library)
    assert row in conformance.PAGE.read_text(), "Run python -m tests.adapters.conformance"
