"""What a browser sees: the console, and the playground."""
