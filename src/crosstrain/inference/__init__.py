"""Use a trained model outside the workflow: evaluate it, predict with it and export it."""
