"""Fine-tunes a small ResNet on class folders or WebDataset tars. Kill it at any time: the same command resumes.

    python finetune.py pets/ out/                               # pets/train/cat/1.jpg, pets/val/cat/2.jpg, ...
    python finetune.py shards/ out/ --image jpg --label cls     # shards/train-000.tar, shards/val-000.tar, ...

Look at out/batch.png first: it shows what the model is given.
"""

import argparse
from pathlib import Path

import torch
import transformers

import headrace as hr

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data")
parser.add_argument("out", type=Path)
parser.add_argument("--image", default="image", help="the column of images")
parser.add_argument("--label", default="label", help="the column of class numbers")
parser.add_argument("--model", default="microsoft/resnet-18", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--rate", type=float, default=3e-4, help="the learning rate")
parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
given = parser.parse_args()

image, label, device = given.image, given.label, "cuda" if torch.cuda.is_available() else "cpu"
train, valid = (hr.records(given.data, [image, label], split=split) for split in ("train", "validation"))
classes = 1 + max(row[label] for row in hr.records(given.data, [label], split="train"))
train = train.shuffle(seed=0).decode_image(image, size=given.size, crop="random", flip=True).batch(given.batch)
valid = valid.decode_image(image, size=given.size, crop="center", resize=given.size * 8 // 7).batch(given.batch)
given.out.mkdir(parents=True, exist_ok=True)
train.preview(given.out / "batch.png")

torch.manual_seed(0)
model = transformers.ResNetForImageClassification.from_pretrained(
    given.model, num_labels=classes, ignore_mismatched_sizes=True
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), given.rate)
loader = train.loader(format="torch", device=device)
parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, given.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

# ImageNet's own. The pixels reach the device as uint8, and are normalised there.
mean, spread = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]


def save():
    torch.save({name: each.state_dict() for name, each in parts.items()}, given.out / "next.pt")
    (given.out / "next.pt").replace(checkpoint)


model.train()
while loader.epoch < given.epochs:
    for step, batch in enumerate(loader, 1):
        loss = model((batch[image] - mean) / spread, labels=batch[label]).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % given.save_every == 0:
            save()
    save()

model.eval()
with torch.no_grad():
    batches = valid.loader(format="torch", device=device)
    right = torch.cat([model((each[image] - mean) / spread).logits.argmax(1) == each[label] for each in batches])
model.save_pretrained(given.out / "model")
print(f"{right.sum()} of {len(right)} validation images are right")
