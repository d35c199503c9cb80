"""OpenAI's files and batches, kept in the server's home and run by `xinf.batch`."""
