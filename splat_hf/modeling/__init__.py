"""The public model classes, and what they are built from."""
