"""Where experts live: VRAM, RAM and disk."""
