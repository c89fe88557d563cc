"""Finds the card, renders and compiles templates, and launches kernels. Knows no operation."""
