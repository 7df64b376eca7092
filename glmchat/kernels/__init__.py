"""Number formats, and the operations a model needs on each device."""
