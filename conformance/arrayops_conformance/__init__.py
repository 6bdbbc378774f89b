"""What arrayops promises on every Array API library, as tests of the public API.

Run `pytest -p arrayops_conformance.options --pyargs arrayops_conformance --xp MODULE`.
"""

import pytest

pytest.register_assert_rewrite("arrayops_conformance.bounds")
