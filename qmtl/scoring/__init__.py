"""From predictions to scores, baselines and intervals."""
