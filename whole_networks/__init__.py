"""--preset own: the search for a whole network, and the networks and the recipe that it uses."""
