"""Write a trained model in a format that others load: one module for each format."""
