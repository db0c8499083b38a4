"""Markov chain steps as pure functions of their state."""
