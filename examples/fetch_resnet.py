"""Puts what resnet.cpp reads into a folder: its weights, its class names and a photograph.

`./dev example resnet` runs this, after installing timm's files in that folder.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from skimage import data, io

folder = Path(sys.argv[1])
if not (folder / "model.safetensors").exists():
    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir=folder)
io.imsave(folder / "cat.png", data.cat())

# timm lists the classes by their WordNet ids, and the words for each id in another file.
tables = folder / "timm/data/_info"
lines = (tables / "imagenet_synset_to_lemma.txt").read_text().splitlines()
words = dict(line.split("\t") for line in lines)
ids = (tables / "imagenet_synsets.txt").read_text().split()
(folder / "names.txt").write_text("".join(f"{words[i]}\n" for i in ids))
