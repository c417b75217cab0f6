"""Packs: compiled plans with their inputs and answers, for a machine that has neither Warp nor MuJoCo."""
