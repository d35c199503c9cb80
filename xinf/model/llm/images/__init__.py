"""The way of a chat's images from a URL to pixels, and into the text of its prompt."""
