"""From a catalog of images to its splits, and from those to pixels. This folder is internal."""
