"""Images for any model that turns them into inputs of its text decoder."""
