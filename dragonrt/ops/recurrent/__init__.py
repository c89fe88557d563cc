"""Recurrent attention, the linear attention of Dragon Hatchling."""
