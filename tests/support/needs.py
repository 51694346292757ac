"""Tests that need something of the machine, such as root or a browser."""

import os

import pytest


def unavailable(reason):
    """Skips the test. In CI, where a skip would go unnoticed, it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
