"""`dragonrt check`."""

import json
import math
from typing import TYPE_CHECKING

import typer

from dragonrt.cli.shared import ArchOption, TableOrJson, TableOrJsonOption, progress_bar

if TYPE_CHECKING:
    from dragonrt.check import Transfer


def command(arch: ArchOption = None, format: TableOrJsonOption = TableOrJson.TABLE) -> None:
    """Run every kernel on this card against float64; exit with 1 on a miss."""
    from dragonrt.bench.tables import table
    from dragonrt.check import checks
    from dragonrt.runtime import arch as architectures

    rows = []
    with architectures.forced(arch), progress_bar() as progress:
        transfer, chosen = _transfer(), architectures.arch()
        planned = checks(chosen)
        for done, check in enumerate(planned):
            progress(f"{check.kernels}: {check.case}", done, len(planned))
            error = check.error(transfer)
            rows.append((check, error, error <= check.limit))

    misses = sum(not passed for *_, passed in rows)
    if format == TableOrJson.JSON:
        listed = [
            {"kernels": c.kernels, "case": c.case, "error_limit": c.limit, "passed": passed}
            | {"relative_l2": error if math.isfinite(error) else None}
            for c, error, passed in rows
        ]
        print(json.dumps({"arch": str(chosen), "checks": listed}, indent=2))
    else:
        cells = [
            [c.kernels, c.case, f"{error:.1e}", f"{c.limit:.0e}", "ok" if passed else "FAILED"]
            for c, error, passed in rows
        ]
        print(table(["kernels", "case", "rel. L2", "limit", "check"], cells, 2, markdown=False))
        print(f"\n{len(rows) - misses} of {len(rows)} checks are within their limits on {chosen}.")
    if misses:
        raise typer.Exit(1)


def _transfer() -> "Transfer":
    from dragonrt.check import Transfer
    from dragonrt.runtime.install import require_cupy

    cupy = require_cupy()
    return Transfer(cupy.asarray, cupy.asnumpy)
