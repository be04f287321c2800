import gc
import weakref

import rlplug


def test_a_large_model_loads_only_after_an_earlier_run_is_freed(train, backend, monkeypatch):
    networks = []

    class Watcher(rlplug.Tracker):
        def setup(self, runtime):
            networks.append(weakref.ref(runtime.policy("default").network))

    gc.disable()
    try:
        train(backend, "trainer.steps=1", tracker=Watcher())
        monkeypatch.setattr("rlplug.backends.garbage.WORTH_COLLECTING_BYTES", 0)
        train(backend, "trainer.steps=0")
        assert networks[0]() is None
    finally:
        gc.enable()
