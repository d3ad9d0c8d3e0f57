"""The exchange of payloads between the replicas, its merging in stages, and the fingerprint that rides in it."""
