"""What a search does around the papers' algorithm, and after it. This folder is internal."""
