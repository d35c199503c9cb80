"""What every tab has: a choice among the models of its kind, and a state for having none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from xinf.client.calls import Json
from xinf.web.playground import markup


@dataclass(frozen=True)
class Kind:
    model_type: str
    name: str
    example: str


class Tab:
    """Lays itself out. `fill` adds the content, and returns its model pickers."""

    def __init__(self, title: str, kind: Kind, fill: Callable[[], Sequence[gr.Dropdown]]) -> None:
        self.title = title
        self._kind = kind
        with gr.Tab(title, id=title, render_children=True) as self.block:
            self._notice = gr.HTML(markup.waiting("Looking for models"), elem_classes="x-notice")
            with gr.Column(visible=False) as self._content:
                self.pickers = fill()

    @property
    def outputs(self) -> list[Any]:
        return [self._notice, self._content, *self.pickers]

    def takes(self, model: Json) -> bool:
        return bool(model["model_type"] == self._kind.model_type)

    def offer(
        self, models: Sequence[Json], chosen: Mapping[gr.Dropdown, str | None], wanted: str | None
    ) -> dict[Any, Any]:
        """Updates that list these models, and keep each picker's choice if it is still there."""
        labels = {model["id"]: _label(model) for model in models if self.takes(model)}
        if not labels:
            advice = f"Launch one, such as {self._kind.example}, and try it here."
            title = f"No {self._kind.name} is running"
            notice = gr.update(
                value=markup.empty(title, advice, leads_to_launch=True), visible=True
            )
            return {self._notice: notice, self._content: gr.update(visible=False)}
        updates: dict[Any, Any] = {
            self._notice: gr.update(visible=False),
            self._content: gr.update(visible=True),
        }
        choices = [(label, uid) for uid, label in labels.items()]
        taken = [chosen[picker] for picker in self.pickers]
        for picker in self.pickers:
            updates[picker] = gr.update(choices=choices)
            if chosen[picker] not in labels:
                taken.append(min(labels, key=lambda uid: (uid in taken, uid != wanted)))
                updates[picker]["value"] = taken[-1]
        return updates


def model_picker(label: str = "Model") -> gr.Dropdown:
    return gr.Dropdown(label=label, filterable=False, interactive=True, elem_classes="x-picker")


def _label(model: Json) -> str:
    abilities = model["model_ability"]
    notes = [
        "base model" if model["model_type"] == "LLM" and "chat" not in abilities else "",
        "takes images" if "vision" in abilities else "",
        "" if model["state"] == "ready" else model["state"],
    ]
    return " · ".join(filter(None, [model["id"], *notes]))
