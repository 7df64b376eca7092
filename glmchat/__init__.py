"""Chat with mixture-of-experts models far larger than the machine."""
