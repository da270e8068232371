"""The experiments of experiment.py: how they are planned, run, resumed and tabulated."""
