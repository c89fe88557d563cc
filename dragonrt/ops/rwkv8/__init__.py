"""The RWKV-8 recurrence."""
