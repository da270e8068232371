"""What the loops of training and scoring need beyond the papers. This folder is internal."""
