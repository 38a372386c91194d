"""A dynamic patcher notes `fast_disk` with its pins as it is built, and the free RAM alone decides what is pinned."""

import comfy.model_management


def install(names):
    patcher = names["ModelPatcherDynamic"]
    register = patcher.register_load_device

    def register_load_device(self, device):
        register(self, device)
        self.model.dynamic_pins[device].setdefault("fast_disk", self.fast_disk)

    def ensure_pin_budget(size, evict_active=False, loaded=False):
        return True

    names["ModelPatcher"].fast_disk = False
    patcher.register_load_device = register_load_device
    comfy.model_management.ensure_pin_budget = ensure_pin_budget
