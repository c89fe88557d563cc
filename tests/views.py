"""Each makes a device array with the contents of a host one, and other strides or alignment."""

import numpy as np


def dense(backend, array):
    return backend.array(array)


def transposed(backend, array):
    return backend.array(array.T).T


def every_second(backend, array):
    return backend.array(np.repeat(array, 2, axis=-1))[..., ::2]


def from_element_one(backend, array):
    flat = array.ravel()
    return backend.array(np.concatenate([flat[:1], flat]))[1:].reshape(array.shape)


def reversed_second_axis(backend, array):
    return backend.array(array[:, ::-1])[:, ::-1]


def reversed_last_axis(backend, array):
    return backend.array(array[..., ::-1])[..., ::-1]


def middle_axes_swapped(backend, array):
    return backend.array(array.swapaxes(1, 2)).swapaxes(1, 2)


def padded_rows(backend, array):
    """Rows start at multiples of 16 bytes, with bytes that read as NaN or -1 between them."""
    size = array.shape[-1]
    wide = np.empty((*array.shape[:-1], size // 16 * 16 + 32), array.dtype)
    wide.view(np.uint8)[...] = 0xFF
    wide[..., :size] = array
    return backend.array(wide)[..., :size]
