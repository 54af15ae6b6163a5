"""The part of `torcharena run` that is inside each process that imports torch."""
