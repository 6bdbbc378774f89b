"""What arrayops promises on every Array API library, as tests of the public API.

Run `python -m arrayops_conformance --xp MODULE`.
"""

import pytest

pytest.register_assert_rewrite("arrayops_conformance.bounds")
