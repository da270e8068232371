"""The parts of evaluate.py and experiment.py. This folder is internal."""
