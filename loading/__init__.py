"""Reading users' files: images and labels, their splits, cells, and the runs of old releases."""
