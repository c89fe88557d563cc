"""What the tests of recurrent attention and RWKV-8 share."""

import numpy as np
import pytest

from dragonrt.inputs.dragon import ATTENTION, RWKV8
from dragonrt.reference.accuracy import errors
from tests import views

both = pytest.mark.parametrize("recurrence", [ATTENTION, RWKV8], ids=["attention", "rwkv8"])
both_ways = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def run(backend, recurrence, x, backward=False, view=views.dense, **options):
    arrays = {
        name: (view if array.ndim > 1 else views.dense)(backend, array) for name, array in x.items()
    }
    results = recurrence.call(arrays, backward, **options)
    return {name: backend.numpy(result) for name, result in results.items()}


def assert_close(results, expected, limits):
    found = {name: errors(result, expected[name]).relative_l2 for name, result in results.items()}
    assert {name: error for name, error in found.items() if not error <= limits[name]} == {}


def check(backend, recurrence, x, backward=False, view=views.dense, **options):
    """Against float64, with the types and the Nones that the arguments call for."""
    results, dtype = run(backend, recurrence, x, backward, view, **options), x["query"].dtype
    if backward:
        types = {name: x[name].dtype for name in recurrence.inputs if name in x}
    else:
        states = recurrence.states if options.get("return_state", True) else ()
        types = {"context": dtype, **dict.fromkeys(states, np.dtype(np.float32))}
    assert {name: result.dtype for name, result in results.items()} == types
    limits = recurrence.limits(dtype, backward, options.get("precision", "highest"))
    assert_close(results, recurrence.in_arrays(x, backward), limits)
    return results


def without(x, *names):
    return {name: array for name, array in x.items() if name not in names}


def tokens_of(x, part):
    by_token = ("query", "value", "grad_context")
    return {name: array[:, :, part] if name in by_token else array for name, array in x.items()}
