"""Compares two runs of lm-eval sample by sample. Give it the --output_path of each."""

import argparse
import json
from pathlib import Path


def replies(folder: Path, task: str) -> list:
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda s: s["doc_id"])
    return [reply for sample in samples for (reply,) in sample["resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2, type=Path)
    folders = parser.parse_args().folders
    choices, texts = (
        list(zip(*(replies(folder, task) for folder in folders), strict=True))
        for task in ("facts_choose", "facts_write")
    )
    gap = max(abs(float(ours[0]) - float(theirs[0])) for ours, theirs in choices)
    print(f"Largest difference in log-likelihood over {len(choices)} choices: {gap:.4f}")
    print("Same verdict on greediness:", sum(ours[1] == theirs[1] for ours, theirs in choices))
    print(f"Same text: {sum(ours == theirs for ours, theirs in texts)} of {len(texts)}")


if __name__ == "__main__":
    main()
