"""Runs the real kernels on the CPU. docs/testing.md says what that proves."""

from tests.executor.build import Compiler, find_compiler
from tests.executor.device import Executor, KernelFaultError

__all__ = ["Compiler", "Executor", "KernelFaultError", "find_compiler"]
