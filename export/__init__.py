"""Exporting a trained network, for programs that do not have evnas."""
