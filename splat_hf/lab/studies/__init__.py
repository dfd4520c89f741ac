"""Small training experiments that compare the native blocks and their options."""
