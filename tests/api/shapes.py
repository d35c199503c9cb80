"""Schemas with few enough values that a small model finishes them in a few tokens."""

from typing import Literal

from pydantic import BaseModel


class Paint(BaseModel):
    """Paint the wall."""

    colour: Literal["red", "grün"]
    glossy: bool


PAINT = Paint.model_json_schema() | {"additionalProperties": False}
ASK = [{"role": "user", "content": "Which paint?"}]
