"""Between fabrics torch's operators read what the kernels return, and a device queues them behind those."""

from unittest import mock

from ubep.backends.native._streamed import StreamedEngine


def awaited_by(runtime):
    """On a fake runtime the operators run at once, so a relay's kernels must have ended."""
    launch = StreamedEngine._run

    def run(engine, call):
        launch(engine, call)
        if engine.plan.band_tokens:
            runtime.synchronize()

    return mock.patch.object(StreamedEngine, "_run", run)
