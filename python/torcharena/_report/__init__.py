"""Facts in, verdicts and advice out. Nothing here imports torch, so a supervisor can use it."""
