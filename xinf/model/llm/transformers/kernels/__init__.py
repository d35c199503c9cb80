"""The only code that knows what device it is on."""
