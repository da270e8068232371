"""What a search can do beyond the papers: other fitnesses, limits, costs and finalists."""
