"""The small kernels around the delta rule. Each function adds its launches to a script."""
