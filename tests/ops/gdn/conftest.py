import pytest

from dragonrt.runtime.arch import arch


@pytest.fixture(autouse=True)
def the_variants_architecture(request, monkeypatch):
    """Renders for a variant's older architecture, unless the card or the user's choice is older."""
    variant = getattr(request.node, "callspec", None) and request.node.callspec.params.get(
        "variant"
    )
    if variant and variant.arch:
        chosen = arch()
        if chosen.source == "default" or chosen.number > int(variant.arch):
            monkeypatch.setenv("DRAGONRT_ARCH", variant.arch)
