"""The kept draws, what is computed from them, and their files."""
