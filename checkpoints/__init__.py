"""The recipe of `nano`, the bundled toy model: its data, its training and its evaluation."""
