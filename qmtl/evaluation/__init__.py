"""From outputs to scores: predictions, baselines and intervals."""
