"""Loaded by schemathesis. With a made-up model, no generated request would get past the 404."""

import schemathesis

from xinf.model.catalog import builtin_families

TAKE_A_FAMILY = "/v1/model_registrations", "/v1/catalog"  # whose `model` is a JSON document


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(case.body, dict):
        return
    if isinstance(case.body.get("model"), str) and not case.path.startswith(TAKE_A_FAMILY):
        case.body["model"] = "scripted"
    # It learns real names from /v1/catalog. With no hub, their launch is rightly a `launch_error`.
    if str(case.body.get("model_name")).lower() in builtin_families():
        case.body["model_name"] += "-made-up"
