"""Data, recipes, optimisers and callbacks for training Splat models with the stock `Trainer`."""
