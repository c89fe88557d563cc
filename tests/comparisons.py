"""Small things that the tests of every family use."""

import pytest


def more(*values):
    """A case that compiles a further configuration of its kernel."""
    return pytest.param(*values, marks=pytest.mark.more)


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        assert result.tobytes() == other.tobytes()
