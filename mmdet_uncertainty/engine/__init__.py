"""Hooks, and the steps of training and predicting."""
