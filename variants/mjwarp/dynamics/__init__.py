"""Replacements for the smooth dynamics: the stages of a step that involve no constraint."""
