"""No router: one SGLang worker's own server takes the public port."""

from orchestrator.frontends.base import FrontendPlugin


class SglangFrontend(FrontendPlugin):
    name = "sglang"
    engine_names = ("sglang",)
