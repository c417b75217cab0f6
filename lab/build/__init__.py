"""From a plan to a program, and recording existing code as a plan."""
