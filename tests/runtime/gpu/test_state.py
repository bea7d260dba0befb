"""A state stays on the device, and a failed call leaves it as it was."""

import pytest
from stateful_models import CASES, assert_follows_its_outputs


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_state_follows_its_outputs(case, target):
    assert_follows_its_outputs(case, target)
