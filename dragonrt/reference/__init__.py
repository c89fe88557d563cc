"""The mathematics in array code, for NumPy and CuPy alike. It computes in its inputs' type."""
