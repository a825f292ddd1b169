"""A borrowed model, its batches and its loss, as one function L(θ)."""
