"""dragonrt beside other libraries. Not part of the package."""
