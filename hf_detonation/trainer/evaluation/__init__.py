"""Evaluation over several processes."""
