"""Studies: many runs, beside baselines, with intervals."""
