"""`splat-hf bench`: speed and memory beside softmax attention."""
