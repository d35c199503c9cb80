"""The supervisor, the workers and the model processes, and how they talk."""
