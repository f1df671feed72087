"""Optional workflows. No other package imports them, except the command line."""
