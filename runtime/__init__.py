"""What the papers' scripts stand on: flags, data, the training step and the run's folder."""
