"""The launch of kernels/gdn/chunk_mma.cuh, and its tensor maps."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dragonrt.ops.gdn.call import STATES
from dragonrt.ops.gdn.configs import ChunkMma
from dragonrt.ops.script import Field, Pointer, structure
from dragonrt.runtime.arrays import ALIGNMENT, Layout, Tensor
from dragonrt.runtime.device import Device, TensorMapShape

WHOLE = 64  # a Schedule counts in 64ths of a sequence
STATE_BYTES = 4 * ChunkMma.head_size**2


class Schedule(NamedTuple):
    """What a launch computes; see kernels/gdn/sm90/job.cuh.

    A launch that `leads` has the next one run beside it. It must start on an idle card: otherwise
    some clusters of both take half as long again, probably since neighbouring multiprocessors then
    run different kernels.
    """

    jobs: int
    pieces: int = 1
    begin: int = 0
    end: int = WHOLE
    runs_beside: bool = False
    leads: bool = False

    def fields(self, checkpoints: Pointer | None = None) -> tuple[Field, ...]:
        numbers = self.jobs, self.pieces, self.begin, self.end, self.runs_beside
        return checkpoints or bytes(8), *numbers


class Window:
    """The tensor map of a [B,T,H,128] array; kernels/gdn/sm90/window.cuh explains its axes."""

    def __init__(self, layout: Layout) -> None:
        batch, tokens, heads, size = layout.shape
        # An axis of size one may have any stride, which the driver might refuse.
        by_batch, by_token, by_head, _ = (
            stride if n > 1 else ALIGNMENT
            for stride, n in zip(layout.strides, layout.shape, strict=True)
        )
        self._empty = layout.size == 0
        self._lead_bytes = ChunkMma.tile * by_token
        self._shape = TensorMapShape(
            layout.dtype.itemsize,
            sizes=(size, heads, ChunkMma.tile, tokens + 1, batch),
            strides=(by_head, by_token, by_token, by_batch),
            box=(ChunkMma.tile, 1, ChunkMma.tile, 1, 1),
        )

    def encode(self, device: Device, address: int) -> bytes:
        if self._empty:  # no kernel will read it, and the driver would refuse it
            return bytes(128)
        return device.tensor_map(address - self._lead_bytes, self._shape)


class Windows:
    """Of q, k, v and the output."""

    def __init__(self, device: Device, config: ChunkMma, arrays: Sequence[Layout]) -> None:
        self._device = device
        self._windows = list(map(Window, arrays if config.tiled_output else arrays[:3]))

    def encode(self, arrays: Sequence[Tensor]) -> list[bytes]:
        pairs = zip(self._windows, arrays, strict=False)
        maps = [window.encode(self._device, x.address) for window, x in pairs]
        return [*maps[:3], maps[-1]]


def clusters_of(multiprocessors: int) -> int:
    """How many run at once; they take the jobs in turn."""
    return max(1, multiprocessors // ChunkMma.scanning_blocks)


def is_helped(multiprocessors: int, jobs: int) -> bool:
    """A cluster lies within one group of multiprocessors, so threes cannot use them all."""
    return jobs <= multiprocessors // 4


def prepare_pass(
    device: Device, config: ChunkMma, schedule: Schedule, busy_clusters: int = 0
) -> Callable[[int, bytes, Sequence[bytes]], None]:
    """The result takes the stream, the call and the windows."""
    clusters = min(schedule.jobs, clusters_of(device.multiprocessors) - busy_clusters)
    launch = device.prepare(config, config.cluster_blocks * clusters, not schedule.leads)
    packed = structure(*schedule.fields())({})
    return lambda stream, call, windows: launch(stream, call, packed, *windows)


def scratch_states(address: int, each_sequence: int) -> bytes:
    """The view of dense states, [value, key] each, of which a sequence has so many."""
    return STATES.pack(address, each_sequence * STATE_BYTES, STATE_BYTES, 4, 4 * ChunkMma.head_size)


class Whole:
    """One launch, in which a cluster takes all of a sequence."""

    def __init__(
        self, device: Device, config: ChunkMma, arrays: Sequence[Layout], sequences: int
    ) -> None:
        jobs = sequences * arrays[2].shape[2]
        config = dataclasses.replace(
            config, has_producer_block=is_helped(device.multiprocessors, jobs)
        )
        self._launch = prepare_pass(device, config, Schedule(jobs))
        self._windows = Windows(device, config, arrays)

    def __call__(self, stream: int, call: bytes, arrays: Sequence[Tensor]) -> None:
        self._launch(stream, call, self._windows.encode(arrays))
