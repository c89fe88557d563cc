"""The four algorithms on float32 multiply-adds, which serve every card. Each is one launch."""

import dataclasses
from dataclasses import dataclass

from dragonrt.ops.gdn.problem import Problem, Rule
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div, round_up


@dataclass(frozen=True)
class _ByColumns(Problem):
    @property
    def block_columns(self) -> int:
        """How many of a head's value columns one block owns."""
        return 32


@dataclass(frozen=True)
class TokenPipe(_ByColumns):
    template = "gdn/token_pipe"
    threads = 128

    @property
    def shared_bytes(self) -> int:
        rows = round_up(self.key_size, 4)
        return 4 * (2 * rows + 4 * self.threads + (rows if self.by_channel else 4))


@dataclass(frozen=True)
class TokenWarp(_ByColumns):
    template = "gdn/token_warp"
    threads = 128


@dataclass(frozen=True)
class TokenFast(_ByColumns):
    template = "gdn/token_fast"
    lane_columns: int
    run_tokens: int

    @property
    def block_columns(self) -> int:
        return 16 * self.lane_columns

    @property
    def shared_bytes(self) -> int:
        rows = round_up(self.key_size, 32)
        by_token = 2 * (rows + 4) + self.by_channel * rows + self.block_columns + 3
        return 2 * 4 * self.run_tokens * by_token


@dataclass(frozen=True)
class ChunkFma(TokenFast):
    template = "gdn/chunk_fma"

    @property
    def shared_bytes(self) -> int:
        weights, exchange = 2 * self.run_tokens + 2, 128
        return super().shared_bytes + 4 * self.run_tokens * (2 * weights + exchange)


def launch(script: Script, x: Rule, algorithm: str) -> None:
    config = _configure(script.target.arch, x, algorithm)
    script.launch(config, x.heads * ceil_div(config.value_size, config.block_columns), x.call())


def _configure(arch: Arch, x: Rule, algorithm: str) -> _ByColumns:
    if algorithm == "token_pipe":
        return TokenPipe(*x.problem)
    if algorithm == "token_warp":
        return TokenWarp(*x.problem)
    kind, long_keys = TokenFast if algorithm == "token_fast" else ChunkFma, x.q.shape[3] > 128
    # A thread holds at most 64 registers of state, and takes the longest run whose buffers fit.
    config = kind(*x.problem, lane_columns=2 if long_keys else 4, run_tokens=8 if long_keys else 16)
    while config.shared_bytes > arch.shared_bytes:
        config = dataclasses.replace(config, run_tokens=config.run_tokens // 2)
    return config
