"""The built-in families, a folder each. `rigid` holds what the rigid-body ones share."""
