"""When a Trainer saves, what it keeps and uploads, and where it goes on from."""
