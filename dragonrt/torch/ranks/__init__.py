"""One sequence on the ranks of a process group, each of which has a consecutive piece of it."""
