"""Work out which weight of B is which weight of A."""
