"""What the commands share: their flags, and how they report bad input."""
