"""Loaded by schemathesis. With a made-up model, no generated request would get past the 404."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    names_a_model = isinstance(case.body, dict) and isinstance(case.body.get("model"), str)
    if names_a_model and "model_registrations" not in case.path:
        case.body["model"] = "scripted"
