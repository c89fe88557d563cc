"""What one of the project's kernels is compiled for."""

import dataclasses
import functools
from abc import ABCMeta
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dragonrt.runtime import params
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import CUDA_NAMES
from dragonrt.runtime.render import KERNELS, Program, render_file

Parameters = tuple[params.Field | params.Struct, ...]


class _Interned(ABCMeta):
    """Every new length configures its kernels again, and finding one is cheaper than making it."""

    __call__ = functools.lru_cache(maxsize=4096, typed=True)(type.__call__)


@dataclass(frozen=True)
class KernelConfig(metaclass=_Interned):
    """The template sees each field. It is named "family/kernel", and its entry point "kernel"."""

    template: ClassVar[str]
    # Whether it supports programmatic dependent launch: it waits for the previous kernel itself.
    pdl: ClassVar[bool] = False
    derived: ClassVar[tuple[str, ...]] = ()  # other attributes that the template sees

    @property
    def name(self) -> str:
        return self.template.rpartition("/")[2]

    @property
    def parameters(self) -> Parameters:
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return 256

    @property
    def shared_bytes(self) -> int:
        return 0

    def render(self, arch: Arch) -> Program:
        values = {name: getattr(self, name) for name in ("shared_bytes", *self.derived)}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            values[field.name] = CUDA_NAMES[value] if isinstance(value, np.dtype) else value
        program = render_file(KERNELS / f"{self.template}.cu.j2", arch.number, values)
        checks = params.assertions(self.name, self.parameters)
        text = f'{program.text}#line 1 "<{type(self).__name__}.parameters>"\n{checks}\n'
        return dataclasses.replace(program, text=text)


@dataclass(frozen=True)
class PdlConfig(KernelConfig):
    pdl = True
