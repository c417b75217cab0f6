"""Holds the model of time against measurements that others published. docs/validation.md has the results."""
