"""What the optimizer does to the model beside its update: it keeps buffers alike, and shows the shared weights."""
