"""Users' files: their images and labels, the splits of those, others' cells, and old runs."""
