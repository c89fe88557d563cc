"""A call's launches, written down from its layouts alone. It needs no card."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from dragonrt.runtime.arch import Target
from dragonrt.runtime.config import KernelConfig
from dragonrt.runtime.dtypes import DType
from dragonrt.runtime.layout import Layout, dense
from dragonrt.runtime.params import Packed, TensorMap, end_to_end

SCRATCH = "scratch"  # the name of the one allocation that holds all of a call's scratch arrays
SCRATCH_ALIGNMENT = 256  # which every allocator gives

Moves: TypeAlias = Mapping[
    str, tuple[str, int]
]  # lets a name stand for so many bytes after another

# Adds a launch later, and is told whether that is to run beside the previous one.
PendingLaunch: TypeAlias = Callable[["Script", bool], None]


class Launch(NamedTuple):
    config: KernelConfig
    blocks: int
    arguments: Packed
    pdl: bool


class Repeat(NamedTuple):
    """Another script's launches, on moved arrays. A loop over chunks is written only once."""

    script: "Script"
    moves: Moves


class Script:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.steps: list[Launch | Repeat] = []
        self.precompiled: list[KernelConfig] = []
        self.scratch_bytes = 0
        self.scratch_alignment = SCRATCH_ALIGNMENT
        self._scratch_end = 0  # of its own arrays, and of those of the scripts around it

    def launch(
        self,
        config: KernelConfig,
        blocks: int,
        first: Packed,
        *others: Packed | TensorMap | None,
        pdl: bool = True,
    ) -> None:
        """Without `pdl`, even a kernel that could start early waits for the previous one to end."""
        if blocks:
            arguments = end_to_end(first, others) if others else first
            self.steps.append(tuple.__new__(Launch, (config, blocks, arguments, pdl)))
        else:
            self.precompile(config)

    def precompile(self, *configs: KernelConfig) -> None:
        """Compiles with the others some kernels that only a later call would launch."""
        self.precompiled += configs

    def scratch(self, dtype: DType, *shape: int, alignment: int = SCRATCH_ALIGNMENT) -> Layout:
        """An uninitialised dense array, which lasts until the script ends."""
        start = -(-self._scratch_end // alignment) * alignment
        array = dense(SCRATCH, shape, dtype, False, start)
        self._scratch_end = start + shape[0] * array.strides[0]
        if self._scratch_end > self.scratch_bytes:
            self.scratch_bytes = self._scratch_end
        if alignment > self.scratch_alignment:
            self.scratch_alignment = alignment
        return array

    def scratch_rows(self, dtype: DType, *shape: int) -> Layout:
        """The same with padded rows, so that each starts at a multiple of 16 bytes."""
        if padding := -shape[-1] % 8:
            padded = self.scratch(dtype, *shape[:-1], shape[-1] + padding)
            return padded.view(shape, padded.strides)
        return self.scratch(dtype, *shape)

    def nested(self) -> "Script":
        """A script for `include`. Its scratch arrays follow this one's, and end when it does."""
        inner = Script(self.target)
        inner._scratch_end = self._scratch_end
        return inner

    def include(self, inner: "Script", moves: Moves | None = None) -> None:
        self.steps += [Repeat(inner, moves)] if moves else inner.steps
        self.precompiled += inner.precompiled
        self.scratch_bytes = max(self.scratch_bytes, inner.scratch_bytes)
        self.scratch_alignment = max(self.scratch_alignment, inner.scratch_alignment)

    def launches(self) -> Iterator[Launch]:
        for step in self.steps:
            if isinstance(step, Launch):
                yield step
            else:
                yield from step.script.launches()

    @property
    def configs(self) -> list[KernelConfig]:
        """Every kernel that it needs, in the order of their first launches."""
        return list(dict.fromkeys([*(x.config for x in self.launches()), *self.precompiled]))

    @property
    def kernel_names(self) -> str:
        return ", ".join(dict.fromkeys(x.config.name for x in self.launches()))
