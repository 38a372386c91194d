"""A job that stops before the VAE decodes, for benchmarks of the denoising alone."""

import contextlib

from comfyui_lockstep import Cancelled, Watcher, generate


def denoise(pipeline, prompt, engine, **settings):
    """The job's report."""

    class UntilDecode(Watcher):
        def cancelled(self):
            return bool(engine.report and engine.report.stages)

    engine.report = None
    with contextlib.suppress(Cancelled):
        generate(pipeline, prompt, engine=engine, watcher=UntilDecode(), **settings)
    return engine.report
