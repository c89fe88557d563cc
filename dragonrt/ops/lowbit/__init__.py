"""Quantisation, packing, and products of int8 codes. `dragonrt.lowbit` is its public face."""
