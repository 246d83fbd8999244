"""Transcribes a folder of audio with Whisper into Parquet. Kill it at any time: the same command does what is left.

    python transcribe.py recordings/ transcripts.parquet

It needs `pip install ".[audio,transformers]"`.
"""

import argparse

import torch
import transformers

import headrace as hr

RATE = 16_000

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder")
parser.add_argument("out")
parser.add_argument("--model", default="openai/whisper-base", help="a name on the Hugging Face Hub, or a folder")


def with_path(row):
    return {"path": row["audio"]["path"], "audio": row["audio"]}


class Whisper:
    """Headrace builds it once for each worker, so the model is loaded there."""

    def __init__(self):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.processor = transformers.WhisperProcessor.from_pretrained(given.model)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(given.model).to(self.device)

    def __call__(self, row):
        is_long = row["audio_length"] > 30 * RATE  # Whisper hears 30 s at a time, and finds its place by timestamps.
        inputs = self.processor(
            row["audio"],
            sampling_rate=RATE,
            truncation=False,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        tokens = self.model.generate(**inputs.to(self.device), return_timestamps=is_long)
        text = self.processor.decode(tokens[0], skip_special_tokens=True)
        return {"path": row["path"], "seconds": row["audio_length"] / RATE, "text": text.strip()}


if __name__ == "__main__":
    given = parser.parse_args()
    sounds = hr.records(given.folder, ["audio"], split="all").map(with_path).decode_audio("audio", rate=RATE)
    report = sounds.map(Whisper, gpus=int(torch.cuda.is_available())).write(given.out)
    print(f"{report.summary}. {report.reused} tasks were found finished.")
