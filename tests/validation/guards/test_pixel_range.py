"""Pixel values beyond what the image processor can give may be refused, and no others."""

import numpy as np
import transformers
from helpers import parse

from export_model.models.transformers import preprocessing
from export_model.shapes.value_ranges import max_item_rms, within_ranges
from export_model.validation.guards.input_values import InputValues
from export_model.validation.guards.value_probes import all_probes

STATISTICS = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
GRAPH = "(float[n,3,32,32] pixel_values) => (float[n,3,32,32] y) { y = Relu(pixel_values) }"


def scaled_up(folder, gain):
    """The probes of larger pixel values, and a sample's RMS."""
    generator = preprocessing.images(folder, transformers.ViTConfig(image_size=32), ())
    context = preprocessing.probe_context({"batch": 2, "height": 32, "width": 32})
    sample = generator.draw(context)["pixel_values"].astype("f")
    sample *= gain / max_item_rms(sample)
    inputs = {"pixel_values": sample}
    values = InputValues(parse(GRAPH).graph, inputs, [], True, generator.peaks)
    probes = all_probes(values, is_lower_precision=True, is_costly=True)
    return [x for x in probes if x.limits["pixel_values"].max_rms]


def rms_of(probe):
    return max_item_rms(probe.changes["pixel_values"])


def test_every_picture_is_within_the_probes_that_repair_must_pass(tmp_path):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **STATISTICS)
    processor.save_pretrained(tmp_path)
    ordinary, *others = scaled_up(tmp_path, gain=1.2)
    assert ordinary.is_ordinary and not any(probe.is_ordinary for probe in others)
    assert rms_of(ordinary) < 2.7 and np.isclose(rms_of(others[0]), 3.6)
    for colour in np.ndindex(2, 2, 2):
        picture = np.full((32, 32, 3), 255 * np.array(colour), np.uint8)
        inputs = dict(processor(picture, return_tensors="np"))
        assert max_item_rms(inputs["pixel_values"]) <= rms_of(ordinary)
        assert all(within_ranges(inputs, probe.limits) for probe in others)


def test_samples_beyond_the_processors_range_keep_the_usual_margin(tmp_path):
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    ordinary = [probe for probe in scaled_up(tmp_path, gain=100) if probe.is_ordinary]
    assert np.isclose(max(map(rms_of, ordinary)), 300)
