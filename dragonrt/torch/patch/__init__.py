"""`dragonrt.torch.patch_transformers`: the delta-rule layers of transformers on `DeltaLayer`."""

from dragonrt.torch.patch.handle import Patch, patch_transformers

__all__ = ["Patch", "patch_transformers"]
