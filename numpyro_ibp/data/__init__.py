"""Users' containers in, checked matrices out. No other folder reads a table."""
