"""What `torcharena doctor --gpu` tries. It needs only torch, and uses the current GPU."""
