"""The Dragon Hatchling layer; kernels/bdh/epilogue.cuh has its formulas."""
