"""Models on disk: the format, its migrations, and starting one model from another."""
