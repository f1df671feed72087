"""The only code that depends on the kind of data."""
