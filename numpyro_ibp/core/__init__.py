"""Types, checks, random numbers and shards, which every other folder uses."""
