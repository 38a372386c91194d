"""A node pack of one file, whose patch cannot be sent to the workers."""

import threading


class LockedPatch:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        lock, model = threading.Lock(), model.clone()

        def block(arguments, extra):
            with lock:
                return extra["original_block"](arguments)

        model.set_model_patch_replace(block, "dit", "double_block", 0)
        return (model,)


NODE_CLASS_MAPPINGS = {"LockedPatch": LockedPatch}
