"""Writes grammars in llguidance's dialect of Lark."""

import json

from xinf.model.llm.generation import JsonSchema, OneOf, Regex


def shape(wanted: JsonSchema | Regex | OneOf) -> str:
    from llguidance import regex_to_lark

    match wanted:
        case JsonSchema(schema):
            return f"%json {json.dumps(schema)}"
        case Regex(pattern):
            return f"/{regex_to_lark(pattern, 'dw')}/"
        case OneOf(texts):
            return " | ".join(json.dumps(text) for text in texts)
