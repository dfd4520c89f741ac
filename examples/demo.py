"""Convert SmolLM2-135M on a small budget with no data set, load the result as any user would, and continue a text."""

import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer

from splat_hf.cli import main

PROMPT = (
    "The lighthouse on the northern cape was built in 1871, after three ships were lost on the reef in a single "
    "winter. Its first keeper, a retired sailor, climbed the stairs every evening to light the lamp, and wrote the "
    "weather into a logbook every morning. For ninety years the keepers who followed him did the same, until the lamp "
    "was made automatic. Today, visitors to the lighthouse can"
)

with tempfile.TemporaryDirectory() as folder:
    main(["convert", "HuggingFaceTB/SmolLM2-135M", folder, "--tokens", "6144", "--length", "256"])
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=48, do_sample=False, repetition_penalty=1.2)
    print(f"\n{tokenizer.decode(output[0])}")
