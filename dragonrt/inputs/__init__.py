"""Seeded inputs with their expected results, for the benchmarks, the checks and the tests."""
