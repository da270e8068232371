"""The parts of evaluate.py: the images that test a network, and the figures of that test."""
