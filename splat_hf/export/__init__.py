"""What travels with a checkpoint: its code, its card, and the way to the Hub."""
