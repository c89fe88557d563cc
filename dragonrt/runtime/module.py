"""`dragonrt.compile`: any template, compiled and launched the way the project's own kernels are."""

import dataclasses
import functools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dragonrt.runtime import arch as architectures
from dragonrt.runtime import nvrtc, signature
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.cupy_device import current_gpu
from dragonrt.runtime.device import Device
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.foreign import Export, Foreign
from dragonrt.runtime.library import Facts, NotAnArrayError
from dragonrt.runtime.ordering import Borrowed, Ordering
from dragonrt.runtime.readers import READERS
from dragonrt.runtime.recording import keep_alive
from dragonrt.runtime.render import KERNELS, Program, render_file, render_text
from dragonrt.runtime.signature import GpuArray, decode_mangled
from dragonrt.runtime.streams import Stream


class Kernel:
    """One `extern "C" __global__` function of a module."""

    def __init__(self, program: Program, name: str) -> None:
        self._program = program
        self.name = name

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *args: object,
        shared_bytes: int = 0,
        stream: Stream = None,
    ) -> None:
        """Enqueues the kernel on the GPU that holds its arrays.

        A pointer takes a CUDA array of its element type (its first element's address) or None.
        A number is converted to the parameter's type. A structure takes `bytes` or a NumPy array
        of its size. Anything else raises before the launch.
        """
        described = list(map(_described, args))
        devices = {device for device, _, _ in described if device}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"{self.name}: expected arrays on one GPU, got {names}")
        device = next(iter(devices), None) or current_gpu()
        function = device.functions(self._program)[self.name]
        sizes = *_dim3("grid", grid), *_dim3("block", block), _bytes(shared_bytes)
        function.check_sizes(sizes)
        packed = signature.pack(self.name, function.parameters, [x for _, _, x in described])
        borrowed, addresses = [], {}
        for position, (_, facts, x) in enumerate(described):
            if isinstance(x, GpuArray) and isinstance(facts[0], Foreign):
                name = f"{self.name}, argument {position}"
                # Many kernels only read through a plain pointer, so a tensor is not marked.
                written = (
                    isinstance(x.address, Export) and not function.parameters[position].to_const
                )
                borrowed.append(Borrowed(facts[0], facts[1], position, name, written))
                addresses[name] = x.address
        ordering = Ordering(device, borrowed) if borrowed else None
        keep_alive(args)
        with device.on(stream) as handle:
            others = ordering.begin(handle, args, addresses) if ordering else []
            if 0 not in sizes[:3]:
                function.launch(sizes, False, handle, packed)
            if ordering:
                ordering.end(handle, others, addresses)


class Module:
    """A compiled template. `module["name"]` is one of its `kernels`; `source` is what NVRTC saw."""

    def __init__(self, program: Program, kernels: Sequence[str]) -> None:
        self._program = program
        self.source = program.source
        self.kernels = tuple(kernels)
        self._kernels = {name: Kernel(program, name) for name in kernels}

    def __iter__(self) -> Iterator[str]:
        return iter(self.kernels)

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str):
            raise TypeError(f"name: expected a kernel's name, got {name!r}")
        if name not in self._program.kernels and name.isidentifier() and name not in self._kernels:
            # A header or a macro may declare it, which only the compiler can tell.
            other = _module(dataclasses.replace(self._program, kernels=(name,)))
            self._kernels |= {found: other[found] for found in other}
        if name not in self._kernels:
            raise KeyError(f"no kernel {name!r}; this module has {list(self.kernels)}")
        return self._kernels[name]


def compile(
    path: str | os.PathLike[str] | None = None,
    *,
    source: str | None = None,
    arch: str | int | Arch | None = None,
    **values: object,
) -> Module:
    """Renders a Jinja template, from `path` or from `source`, and compiles it.

    The template sees `values` and `arch` (a number such as 90), and may include the project's
    headers and files beside it. The same rendered text is compiled once, and kept on disk.
    Without a GPU the template is still compiled, and only `launch` fails.
    """
    if (path is None) == (source is None):
        raise TypeError("compile: expected either a path or source=, got both or neither")
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"path: expected a str or a path, got {type(path).__name__}")
    if not isinstance(source, str | None):
        raise TypeError(f"source: expected the template as a str, got {type(source).__name__}")
    number = (architectures.arch() if arch is None else architectures.parse(arch)).number
    if path is None:
        return _module(render_text(str(source), number, values))
    found = next((p for p in (Path(path), KERNELS / path) if os.path.isfile(p)), None)  # noqa: PTH113
    if found is None:
        raise FileNotFoundError(f"path: no template at {str(path)[:200]!r}; text goes in source=")
    return _module(render_file(found.resolve(), number, values))


@functools.cache
def _module(program: Program) -> Module:
    try:
        device = current_gpu()
    except GpuUnavailableError:
        pass
    else:
        if Arch(program.arch).runs_on(device.capability):
            return Module(program, list(device.functions(program)))
    signatures = nvrtc.build(program).signatures
    return Module(program, [k for k, s in signatures.items() if decode_mangled(s) is not None])


def _described(value: object) -> tuple[Device | None, Facts, object]:
    """A GPU array with its card and facts. A host array may be a structure, and stays as it is."""
    try:
        address, facts = READERS.read(value)
        device, layout = facts[0].describe("", facts) if facts[0] else (None, None)
    except NotAnArrayError:
        return None, (), value
    return device, facts, GpuArray(address, layout.dtype) if device and layout else value


def _bytes(shared_bytes: int) -> int:
    try:
        return operator.index(shared_bytes)
    except TypeError:
        raise TypeError(f"shared_bytes: expected an integer, got {shared_bytes!r}") from None


def _dim3(name: str, sizes: int | Sequence[int]) -> tuple[int, int, int]:
    try:
        listed = [operator.index(n) for n in (sizes if isinstance(sizes, Sequence) else [sizes])]
    except TypeError:
        listed = []
    if not 1 <= len(listed) <= 3:
        raise TypeError(f"{name}: expected one to three integers, got {sizes!r}")
    x, y, z = [*listed, 1, 1][:3]
    return x, y, z
