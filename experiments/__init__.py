"""The experiments of experiment.py."""
