"""How a model writes its reasoning and tool calls: parsers, and the grammars that force them."""
