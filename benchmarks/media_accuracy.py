"""The SNR of an export on real photographs or speech that no step of the export has seen.

Each input is run alone, and compared with transformers in plain numpy. The photographs are
scikit-image's. The speech is from Debian's pocketsphinx-testdata and codec2-examples, by speakers
who are not in the package's own clips. An encoder-decoder is compared at its encoder's output.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import soundfile
import soxr
import torch
import transformers
from PIL import Image
from real_inputs import photographs, snr
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import export_model
from export_model.logs import quiet_libraries
from export_model.shapes.arrays import Arrays

_CLIPS = [
    *(f"pocketsphinx/test/data/cards/00{number}.wav" for number in range(1, 6)),
    *(f"pocketsphinx/test/data/{name}.raw" for name in ("goforward", "numbers", "something")),
    *(f"codec2/wav/{name}.wav" for name in ("big_dog", "forig", "morig", "hts1a", "hts2a", "mmt1")),
    "codec2/wav/vk5qi.wav",
    "codec2/raw/speech_orig_16k.wav",
]
_RAW_FORMAT = {"samplerate": 16000, "channels": 1, "subtype": "PCM_16"}


def image_inputs(name: str) -> Iterator[tuple[str, Arrays]]:
    processor = AutoImageProcessor.from_pretrained(name)
    for path in photographs():
        yield path.name, processor(Image.open(path).convert("RGB"), return_tensors="np")


def speech_inputs(name: str, share: Path) -> Iterator[tuple[str, Arrays]]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    rate = extractor.sampling_rate
    for path in (share / clip for clip in _CLIPS):
        if not path.exists():
            raise click.ClickException(
                f"There is no {path}. Install pocketsphinx-testdata and codec2-examples."
            )
        sound, own_rate = soundfile.read(path, **(_RAW_FORMAT if path.suffix == ".raw" else {}))
        sound = soxr.resample(sound, own_rate, rate)
        yield path.name, extractor(sound, sampling_rate=rate, return_tensors="np")


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--model", "name", required=True, help="The checkpoint that was exported.")
@click.option("--share", type=Path, default="/usr/share", help="Where the speech is installed.")
def main(folder: Path, name: str, share: Path) -> None:
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    reference = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    takes_images = reference.main_input_name == "pixel_values"
    if (folder / "encoder").is_dir():
        folder, reference = folder / "encoder", reference.get_encoder()
    export = export_model.load(folder)
    names = [port.name for port in export.inputs]
    results: dict[str, dict[str, float]] = {}
    for label, encoded in image_inputs(name) if takes_images else speech_inputs(name, share):
        inputs = {key: np.asarray(encoded[key]) for key in names if key in encoded}
        with torch.no_grad():
            expected = reference(**{key: torch.from_numpy(x) for key, x in inputs.items()})
        actual = export(inputs)
        for output in actual.keys() & expected.keys():
            results.setdefault(output, {})[label] = snr(
                [actual[output]], [expected[output].numpy()]
            )
    if not results:
        raise click.ClickException(f"The export has none of {architecture}'s outputs.")
    for output, snrs in sorted(results.items()):
        values = sorted(snrs.values())
        print(f"{output}: worst {values[0]:.1f} dB, median {np.median(values):.1f} dB")
        for label in sorted(snrs, key=snrs.__getitem__):
            print(f"  {snrs[label]:5.1f}  {label}")


if __name__ == "__main__":
    with quiet_libraries():
        main()
