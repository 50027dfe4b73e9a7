"""Training on Lightning: one module for every network, and what keeps a run exact and resumable."""
