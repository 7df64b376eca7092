"""GLM-5.2 at full size on the real engine, with random weights and replayed routes."""
