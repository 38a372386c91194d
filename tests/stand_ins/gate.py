"""A node at which a test can hold a job, so that it need not race it. On a MODEL, it stands in every sampling step."""

import math
import time

import comfy.model_management
from aiohttp import web
from comfy.model_patcher import ModelPatcher

STATE = {"passes": math.inf, "delay": 0, "holding": False}


def pass_through():
    try:
        while STATE["passes"] < 1:
            STATE["holding"] = True
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.01)
    finally:
        STATE["holding"] = False
    STATE["passes"] -= 1
    time.sleep(STATE["delay"])


def after_step(arguments):
    pass_through()
    return arguments["denoised"]


class Gate:
    RETURN_TYPES = ("*",)
    FUNCTION = "hold"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}}

    def hold(self, value):
        if isinstance(value, ModelPatcher):
            value = value.clone()
            value.set_model_sampler_post_cfg_function(after_step)
        else:
            pass_through()
        return (value,)


def install(routes):
    @routes.post("/gate")
    async def set_gate(request):
        """It lets `passes` through, each after `delay` seconds. Without those it is open."""
        STATE.update({"passes": math.inf, "delay": 0} | await request.json())
        return web.json_response({})

    @routes.get("/gate")
    async def is_holding(request):
        return web.json_response(STATE["holding"] and STATE["passes"] < 1)
