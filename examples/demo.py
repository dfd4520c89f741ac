"""Convert SmolLM2-135M on a small budget, load the result as any user would, and ask it for a fact from far back."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer

from splat_hf import convert
from splat_hf.cli import main

TEACHER, SLOTS = "HuggingFaceTB/SmolLM2-135M", 64
FACT, QUESTION = "\nThe ferry's call sign is 58213.\n", "\nThe ferry's call sign is"

# Python's own language reference is the text. The topic that hides the fact is left out of the calibration.
filler = topics["types"][:4500]
text = "\n".join(dict.fromkeys(topic for topic in topics.values() if filler[:200] not in topic))

with tempfile.TemporaryDirectory() as folder:
    data, out = Path(folder, "reference.txt"), str(Path(folder, "out"))
    data.write_text(text, encoding="utf-8")
    main(["convert", TEACHER, out, "--data", str(data), "--slots", str(SLOTS), "--tokens", "12288", "--length", "1024"])
    tokenizer = AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    inputs = tokenizer(filler[:300] + FACT + filler[300:] + QUESTION, return_tensors="pt")
    print(f"\nTold {FACT.strip()!r}, and asked {len(tokenizer(filler[300:]).input_ids)} tokens later:")
    models = {
        "converted": AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True),
        "plain window": convert(TEACHER, slots=SLOTS + 16),  # untrained, with the splat memory's bytes as 16 more slots
    }
    for name, model in models.items():
        output = model.generate(**inputs, max_new_tokens=7, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        print(f"{name:>14}: {(QUESTION + tokenizer.decode(output[0, -7:])).strip()!r}")
