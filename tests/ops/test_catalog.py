"""Every kernel compiles for every architecture, within that architecture's means."""

import pytest

from dragonrt.ops import catalog
from dragonrt.runtime import nvrtc
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.install import OLDEST_CARD
from dragonrt.runtime.render import KERNELS


def cases():
    seen = set()
    for number in (90, 75, 80, 89, 100, 120, 61, 70):
        for index, config in enumerate(catalog.kernels(Arch(number))):
            marks = [pytest.mark.more] if config.name in seen else []
            seen.add(config.name)
            yield pytest.param(
                Arch(number), config, marks=marks, id=f"{Arch(number)}-{config.name}-{index}"
            )


@pytest.mark.parametrize(("arch", "config"), list(cases()))
def test_compiles_cleanly(needs_nvrtc, arch, config):
    if arch.number < OLDEST_CARD[nvrtc.version()[0]]:
        pytest.skip('needs NVRTC 12: pip install ".[cuda12]"')
    if arch.number >= 100 and nvrtc.version() < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    log = nvrtc.build(config.render(arch)).log
    used = nvrtc.resources(log, config.name)
    assert used.registers > 0
    assert used.static_shared_bytes + config.shared_bytes <= arch.shared_bytes
    assert (used.spill_bytes, used.stack_bytes, used.serialized_wgmma) == (0, 0, False)
    assert "warning" not in log.replace("warning: Architectures prior to", "")


def test_every_template_is_listed():
    listed = {
        config.template for number in (75, 80, 90) for config in catalog.kernels(Arch(number))
    }
    templates = (path.relative_to(KERNELS).as_posix() for path in KERNELS.rglob("*.cu.j2"))
    assert listed == {name.removesuffix(".cu.j2") for name in templates}
