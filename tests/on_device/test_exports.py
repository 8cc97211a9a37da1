"""An exported text model shows the same neurons on a device as on the CPU."""

import deepwitness
from tests.models.test_hugging_face_exports import TEXTS, text_export


def test_an_exported_text_model_is_covered_alike():
    file = text_export("learned positions", length=9)
    on_cpu, on_device = (
        deepwitness.cover(file, TEXTS[:2], device=device, out=device).criteria["nc"].covered
        for device in ("cpu", "auto")
    )
    assert on_device == on_cpu > 0
