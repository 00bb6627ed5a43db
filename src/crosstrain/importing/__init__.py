"""What the importers share: they follow a user's model, and write its graph."""
