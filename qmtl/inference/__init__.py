"""Using a saved model. Nothing here imports Lightning."""
