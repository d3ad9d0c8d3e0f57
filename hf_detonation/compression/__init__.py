"""Blocks and buckets, the bytes of a payload, the update rules, and the kernels that compute them."""
