"""From a plan to a program: recording, compiling, and packing parameters."""
