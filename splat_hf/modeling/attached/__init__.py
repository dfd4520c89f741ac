"""The splat layer that a converted model hangs on its host's attention."""
