"""What the rigid-body families share: models, their states, constraint rows, and work within a block."""
