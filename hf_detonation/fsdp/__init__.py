"""Sharding a model inside its replica, its precision, and gathering its whole weights."""
