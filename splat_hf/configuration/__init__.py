"""`SplatConfig`, and the options of converted and of native models."""
