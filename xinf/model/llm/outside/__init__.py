"""What the engines that are not ours have in common: each runs as a child, and speaks HTTP."""
