"""The operations: each validates, chooses a configuration, and launches."""
