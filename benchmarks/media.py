"""Make the images and the speech on which `hosts.py` measures a conversion, and those on which it is calibrated.

python benchmarks/media.py crops OUT COUNT PHOTO...    random crops of photographs
python benchmarks/media.py speech OUT COUNT TEXT       espeak-ng reads 10 to 60 words at a time, in several voices
"""

import random
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

VOICES = ["en-us", "en-gb", "en-us+f3", "en-gb-x-rp+m3", "en-us+m7", "en-gb+f2"]


def crops(folder, count, photos, generator):
    for place, name in enumerate(photos):
        photo = Image.open(name)
        photo.thumbnail((1280, 1280))
        for index in range(place, count, len(photos)):
            side = round(min(photo.size) * generator.uniform(0.4, 1))
            left, top = (generator.randint(0, size - side) for size in photo.size)
            crop = photo.crop((left, top, left + side, top + side)).convert("RGB").resize((256, 256))
            crop.save(folder / f"{index}.jpg", quality=95)


def speech(folder, count, texts, generator):
    words = re.sub(r" ?@(.)@ ?|=", r"\1", Path(texts[0]).read_text(encoding="utf-8")).split()
    for index in range(count):
        start = generator.randrange(len(words) - 60)
        text = " ".join(words[start : start + generator.randint(10, 60)])
        voice = ["-v", generator.choice(VOICES), "-s", str(generator.randint(150, 180))]
        subprocess.run(["espeak-ng", *voice, "-w", folder / f"{index}.wav", "--stdin"], input=text.encode(), check=True)
        (folder / f"{index}.txt").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    kind, output, number, *sources = sys.argv[1:]
    Path(output).mkdir(parents=True)
    {"crops": crops, "speech": speech}[kind](Path(output), int(number), sources, random.Random(0))
