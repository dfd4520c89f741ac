"""The stand-alone blocks, and the models built from them."""
