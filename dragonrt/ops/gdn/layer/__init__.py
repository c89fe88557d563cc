"""The delta-rule layer: everything between a linear-attention layer's projections."""
