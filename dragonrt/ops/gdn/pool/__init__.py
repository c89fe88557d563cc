"""Pools of states and histories: the caller's own arrays, or dragonrt's with a log."""
