"""What the tests share: studies, stand-ins, and ways to run many jobs in few processes."""
