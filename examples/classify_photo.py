"""A pretrained ResNet-18 from huggingface.co classifies a photo, with and without an arena."""

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from torcharena import arena, keep, own

MODEL = "hf-hub:timm/resnet18.a1_in1k"


def load():
    """The model, and scikit-learn's photo of a palace as its input."""
    model = timm.create_model(MODEL, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, prepare(Image.fromarray(load_sample_image("china.jpg")))[None]


@torch.no_grad()
def main():
    model, photo = load()
    expected = model(photo)
    with own(model), arena(limit="256MiB") as block:
        logits = keep(model(photo))
    if not torch.equal(logits, expected):
        raise SystemExit("the output differs inside the arena")

    names = timm.data.ImageNetInfo()
    for chance, index in zip(*logits[0].softmax(0).topk(3), strict=True):
        print(f"{chance:6.1%}  {names.index_to_description(int(index))}")
    print(f"The output is identical in an arena, which peaked at {block.stats.peak_bytes:,} bytes.")


if __name__ == "__main__":
    main()
