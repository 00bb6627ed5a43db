"""Each framework's model, and what its functions mean."""
