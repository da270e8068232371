"""What the papers' scripts stand on: flags, the run's folder, data, the training step, testing."""
