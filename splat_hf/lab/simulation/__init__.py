"""A GPU that is simulated on the CPU, for checking and counting what cannot be run without one."""
