"""Searches beyond the papers': other algorithms and fitnesses, size limits, and finalists."""
