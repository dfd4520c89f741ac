"""What makes any host model call the attached layer."""
