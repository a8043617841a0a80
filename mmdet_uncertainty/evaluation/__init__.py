"""Matching, average precision, the scores of σ and the face protocols."""
