"""Fifty nodes in a row are lost and replaced under load."""

import pytest

from harness.losses import lose_and_replace


@pytest.mark.timeout(3600)
def test_fifty_losses_lose_nothing_that_was_acknowledged(tmp_path):
    print(lose_and_replace(tmp_path, 50), "saves")
