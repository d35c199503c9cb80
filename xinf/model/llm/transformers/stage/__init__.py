"""One stage of a model whose layers are divided among several."""
